"""A small U-Net, from an image and a condition to an image."""

import itertools
import math

import torch
from torch import Tensor, nn

INNER_SIDE = 16  # larger images add narrow levels without blocks on the outside, so they cost little more


def _norm(width: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(math.gcd(width, 8), width), nn.SiLU())


class Block(nn.Module):
    """Residual. The condition shifts its middle."""

    def __init__(self, width: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(_norm(width), nn.Conv2d(width, width, 3, 1, 1))
        self.shift = nn.Linear(embedding, width)
        self.second = nn.Sequential(_norm(width), nn.Conv2d(width, width, 3, 1, 1))
        self.second.get_parameter("1.weight").data *= 0.1  # so that it starts near the identity

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.second(self.first(x) + self.shift(embedding)[:, :, None, None]) + x


class Level(nn.Module):
    """Halves the side, works there and further in, and doubles the side again."""

    def __init__(self, outer: int, width: int, side: int, embedding: int, inner: "Level | None") -> None:
        """`outer` is the width of its input, and `side` is the halved one."""
        super().__init__()
        geometry = (4, 2, 1) if side >= INNER_SIDE else (2, 2, 0)
        self.halve, self.enlarge = nn.Conv2d(outer, width, *geometry), nn.ConvTranspose2d(width, outer, *geometry)
        self.positions = nn.Parameter(torch.zeros(1, width, side, side)) if side == INNER_SIDE else None
        self.before = Block(width, embedding) if side < INNER_SIDE else None
        self.inner = inner
        self.after = Block(width, embedding) if inner and side <= INNER_SIDE else None
        self.norm = _norm(width) if side >= INNER_SIDE else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = self.halve(x)
        if self.positions is not None:
            x = x + self.positions
        if self.before:
            x = self.before(x, embedding)
        if self.inner:
            x = self.inner(x, embedding) + x
        if self.after:
            x = self.after(x, embedding)
        return self.enlarge(self.norm(x))


class UNet(nn.Module):
    """Its output starts at zero."""

    def __init__(self, size: int, channels: int, width: int, condition: int) -> None:
        super().__init__()
        embedding = 4 * width
        self.embed = nn.Sequential(
            nn.Linear(condition, embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU()
        )
        sides = [size >> level for level in range(1, size.bit_length() - 2)]
        widths = [channels, *[max(2, width // 2)] * (len(sides) - 3), width, 2 * width, 3 * width]
        level = None
        for side, (outer, own) in reversed(list(zip(sides, itertools.pairwise(widths), strict=True))):
            level = Level(outer, own, side, embedding, level)
        assert level is not None
        self.levels = level
        for parameter in level.enlarge.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.levels(x, self.embed(condition))
