"""Training a classifier on real and replayed images (thesis eqs. 5.14 to 5.16)."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife import ops
from fastlife.config import Config
from fastlife.training import draws

SHARPER = 1.6  # smoothed targets make a network unsure, so its logits are this much larger than those that they train
PLENTY = 1000  # images of a label, which need no margin
WIDEST_MARGIN, LONG_RUN = 4.0, 1000  # logits; updates


def one_hot(label: Tensor, count: Any) -> Tensor:
    """A row of zeros for an unlabelled image."""
    return (label[:, None] == torch.arange(count, device=label.device)).float()


def jitter(images: Tensor, strength: float) -> Tensor:
    """A small random shift, turn and stretch of each image."""
    if not strength:
        return images
    n, side = len(images), images.shape[2]
    theta = (2 * draws.uniform_like(images.new_empty(n, 2, 3)) - 1) * (0.1 * strength)
    theta.diagonal(dim1=1, dim2=2).add_(1)
    line = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
    x, y, shift = theta[:, None, None].unbind(4)
    grid = (x * line[:, None] + shift) + y * line[:, None, None]
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def margins(counts: Tensor, steps: int) -> Tensor:
    """[labels] the lead that each label's logit is trained to have, from how many images it has had.

    A few images, however often they are drawn, cover only a part of their class, and the longer the training, the
    closer the boundary draws around it. A margin widens that part again.
    """
    usual = counts.float().mean().clamp(max=PLENTY)
    return (usual / counts.clamp(min=1)).log().clamp(0, WIDEST_MARGIN) * min(1, steps / LONG_RUN) ** 0.5


class ClassifierLoss:
    """Cross-entropy. On replayed images, part of the target is what the classifier said before this task:
    that carries over what it learnt from real images."""

    def __init__(
        self, network: nn.Module, config: Config, backend: str, margins: Tensor, known: Tensor | None = None
    ) -> None:
        """`known` [labels] marks those that the network has learnt."""
        self.margins = margins
        self.network, self.config, self.backend, self.known = network, config, backend, known
        self.before = copy.deepcopy(network) if config.distil and known is not None and known.any() else None

    def _logits(self, network: nn.Module, images: Tensor) -> Tensor:
        scale = 1 / SHARPER if self.config.smoothing else 1
        return scale * (ops.forward(network, images, self.backend) - self.margins)

    def __call__(self, images: Tensor, label: Tensor, replayed: int = 0) -> Tensor:
        """The last `replayed` rows are replayed ones."""
        c, images = self.config, jitter(images, self.config.augment)
        logits = self._logits(self.network, images)
        target = one_hot(label, logits.shape[1])
        target = target.lerp(target.mean(1, keepdim=True), c.smoothing)  # an unlabelled row stays zero
        if self.before is not None and self.known is not None and replayed:
            with torch.no_grad():
                earlier = self._logits(self.before, images[-replayed:])
                target[-replayed:].lerp_(earlier.masked_fill(~self.known, -1e4).softmax(1), c.distil)
        return F.cross_entropy(logits, target)
