"""Codes: the fixed vectors that tell a network which cluster, or which expert's images, to draw."""

import torch
import torch.nn.functional as F
from torch import Tensor

CODE = 32  # their length


def code(index: int) -> Tensor:
    """[CODE] a shared first entry, then a direction of its own: an axis while they last, then a random one."""
    direction = torch.eye(CODE - 1)[index] if index < CODE - 1 else F.normalize(torch.randn(CODE - 1), dim=0)
    return torch.cat([torch.ones(1), direction])


def generator_input(noise: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([noise, 4 * codes], 1)  # scaled to be heard beside the noise


def one_hot(label: Tensor, count: int) -> Tensor:
    """A row of zeros for an unlabelled image."""
    return (label[:, None] == torch.arange(count, device=label.device)).float()
