"""The default features. They need no weights and no download."""

import torch
import torch.nn.functional as F
from torch import Tensor

APPEARANCE = 148  # their number
SIDE = 32  # at which they are taken


def _root(values: Tensor, cell: int, weight: float) -> Tensor:
    """Spreads out the values near zero, so an image simpler than a set's own lies as far from it as a busier one."""
    return (F.avg_pool2d(values, cell) + 1e-4).sqrt() * weight


def appearance(images: Tensor) -> Tensor:
    """Pooled brightness, colour, edges, mid-tones and saturation."""
    x = F.avg_pool2d(images, images.shape[2] // SIDE).expand(-1, 3, -1, -1)
    red, green, blue = x[:, 0:1], x[:, 1:2], x[:, 2:3]
    grey = (red + green + blue) / 3
    warm, cold = red - green, blue - green
    across = F.pad((grey[:, :, :, 1:] - grey[:, :, :, :-1]).abs(), (0, 1))
    down = F.pad((grey[:, :, 1:] - grey[:, :, :-1]).abs(), (0, 0, 0, 1))
    groups = [
        F.avg_pool2d(grey, 4),
        F.avg_pool2d(warm, 8),
        F.avg_pool2d(cold, 8),
        _root(across, 8, 3.0),
        _root(down, 8, 3.0),
        _root(grey * (1 - grey), 8, 2.0),
        _root(warm.abs() + cold.abs(), 16, 2.0),
    ]
    return torch.cat([group.flatten(1) for group in groups], 1)
