"""Random changes to each image of a batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.training import draws

LONGEST_SHIFT = 1 / 8  # of the side


def _moved(images: Tensor, matrices: Tensor, mode: str, padding: str) -> Tensor:
    """By the affine `matrices` [n, 2, 3], on a square from -1 to 1."""
    side = images.shape[2]
    line = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
    x, y, shift = matrices[:, None, None].unbind(4)
    grid = (x * line[:, None] + shift) + y * line[:, None, None]
    return F.grid_sample(images, grid, mode, padding, align_corners=False)


def jitter(images: Tensor, strength: float) -> Tensor:
    """A small shift, turn and stretch."""
    if not strength:
        return images
    matrices = (2 * draws.uniform_like(images.new_empty(len(images), 2, 3)) - 1) * (0.1 * strength)
    matrices.diagonal(dim1=1, dim2=2).add_(1)
    return _moved(images, matrices, "bilinear", "border")


def _shifted(images: Tensor, mirroring: float, padding: str) -> Tensor:
    """By whole pixels, which blurs nothing. `mirroring` is each image's chance of that too."""
    chance = draws.uniform_like(images.new_empty(len(images), 3))
    matrices = images.new_zeros(len(images), 2, 3)
    matrices[:, 0, 0] = torch.where(chance[:, 0] < mirroring, -1.0, 1.0)
    matrices[:, 1, 1] = 1
    matrices[:, :, 2] = 2 * LONGEST_SHIFT * (2 * chance[:, 1:] - 1)
    return _moved(images, matrices, "nearest", padding).contiguous(memory_format=torch.channels_last)


def shifted_and_mirrored(images: Tensor) -> Tensor:
    return _shifted(images, 0.5, "reflection")


def shifted(images: Tensor) -> Tensor:
    """Zeros fill the gap. No pixel is used twice, so a GPU's gradients repeat exactly."""
    return _shifted(images, 0.0, "zeros")
