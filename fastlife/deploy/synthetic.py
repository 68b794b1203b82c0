"""Pictures with the statistics of photographs, to check and calibrate a backbone on when no real image is left."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.data.tensors import to_tensor
from fastlife.devices import CPU
from fastlife.privacy.patchworks import clouds

LEAVES, TEXTURES = 60, 4


def dead_leaves(count: int, side: int) -> Tensor:
    """Textured shapes of all sizes, which hide one another. Some pictures are blurred, and some have a white ground."""
    line = torch.linspace(-1, 1, side)
    grid = torch.stack(torch.meshgrid(line, line, indexing="ij"), 2)
    pictures = []
    for number in range(count):
        textures = F.interpolate(to_tensor(clouds(TEXTURES, 128, 3), CPU), side, mode="bilinear")
        picture = torch.ones(3, side, side) if number % 4 == 0 else textures[0]
        for _ in range(int(torch.randint(4, LEAVES, ()))):
            radius = 0.03 * 20 ** torch.rand(())
            offsets = (grid - (1.6 * torch.rand(2) - 0.8)) @ (torch.eye(2) + 0.7 * torch.randn(2, 2))
            inside = (offsets.abs().amax(2) if torch.rand(()) < 0.5 else offsets.norm(dim=2)) < radius
            colour = torch.rand(()) + 0.2 * torch.randn(3, 1, 1)
            picture = torch.where(inside, colour + 0.6 * (textures[int(torch.randint(TEXTURES, ()))] - 0.5), picture)
        blur = 1 + 2 * (number % 3)
        pictures.append(F.avg_pool2d(picture.clamp(0, 1), blur, 1, blur // 2, count_include_pad=False))
    return torch.stack(pictures)
