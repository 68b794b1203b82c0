"""Networks as people write them, to time the kernels on."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from fastlife.nn import NETWORKS
from fastlife.nn.pixels import PixelFlatten, PixelUnflatten

CLASSES = 10


def as_users_write(network: nn.Sequential) -> nn.Sequential:
    """With PyTorch's own layers and layout."""

    def usual(layer: nn.Module) -> nn.Module:
        if isinstance(layer, PixelUnflatten):
            return nn.Unflatten(1, layer.unflattened_size)
        return nn.Flatten() if isinstance(layer, PixelFlatten) else layer

    return nn.Sequential(*map(usual, network)).to(memory_format=torch.contiguous_format)


def bare(size: int, channels: int, width: int) -> nn.Sequential:
    """DCGAN's critic: `width` channels first, then doubling."""
    return as_users_write(NETWORKS["conv"].encoder(size, channels, width * size // 32, 1))


class Wrapped(nn.Module):
    def __init__(self, size: int, channels: int, width: int) -> None:
        super().__init__()
        *features, _, self.head = bare(size, channels, width)
        self.features = nn.Sequential(*features)

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(x)
        return self.head(x.reshape(x.size(0), -1)).view(-1)


def with_spectral_norm(size: int, channels: int, width: int) -> nn.Module:
    layers = bare(size, channels, width)
    return nn.Sequential(*(spectral_norm(layer) if hasattr(layer, "weight") else layer for layer in layers))


class Projection(Wrapped):
    """Miyato and Koyama's critic of an image and its label."""

    def __init__(self, size: int, channels: int, width: int) -> None:
        super().__init__(size, channels, width)
        self.embedding = nn.Embedding(CLASSES, self.head.get_parameter("weight").shape[1])
        nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        features = self.features(x).flatten(1)
        return self.head(features) + (self.embedding(labels) * features).sum(1, keepdim=True)


def patch(size: int, channels: int, width: int) -> nn.Module:
    *features, _, _ = bare(size, channels, width)
    return nn.Sequential(*features, nn.Conv2d(4 * width * size // 32, 1, 3, 1, 1))


class _PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, width: int, halves: bool, first: bool = False) -> None:
        super().__init__()
        self.first, self.halves = first, halves
        self.a, self.b = nn.Conv2d(inputs, width, 3, 1, 1), nn.Conv2d(width, width, 3, 1, 1)
        self.shortcut = nn.Conv2d(inputs, width, 1) if halves else None

    def forward(self, x: Tensor) -> Tensor:
        h = self.b(F.relu(self.a(x if self.first else F.relu(x))))
        if self.shortcut is None:
            return h + x
        return F.avg_pool2d(h, 2) + self.shortcut(F.avg_pool2d(x, 2))


class ResNetCritic(nn.Module):
    """Gulrajani et al.'s critic for CIFAR-10, which has a width of 128."""

    def __init__(self, size: int, channels: int, width: int) -> None:
        super().__init__()
        rest = (_PreActivationBlock(width, width, halves) for halves in (True, False, False))
        self.blocks = nn.Sequential(_PreActivationBlock(channels, width, halves=True, first=True), *rest)
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.blocks(x)).mean((2, 3)))


class _Bottleneck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 2 * width
        grouped = nn.Conv2d(wide, wide, 3, 1, 1, groups=max(1, wide // 16))
        self.branch = nn.Sequential(
            nn.Conv2d(width, wide, 1),
            nn.LeakyReLU(0.2),
            grouped,
            nn.LeakyReLU(0.2),
            nn.Conv2d(wide, width, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def r3gan(size: int, channels: int, width: int) -> nn.Module:
    """In the manner of Huang et al.'s critic: inverted bottlenecks with grouped 3x3 layers, and no norm."""
    levels = [layer for _ in range(size.bit_length() - 3) for layer in (_Bottleneck(width), nn.AvgPool2d(2))]
    head = nn.Conv2d(width, width, 4, groups=width), nn.Flatten(), nn.Linear(width, 1)
    return nn.Sequential(nn.Conv2d(channels, width, 1), *levels, _Bottleneck(width), *head)


def thesis(size: int, channels: int, width: int) -> nn.Module:
    return as_users_write(NETWORKS["thesis"].encoder(size, channels, width, 1))


CRITICS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "bare": bare,
    "wrapped": Wrapped,
    "spectral norm": with_spectral_norm,
    "label": Projection,
    "patch": patch,
    "ResNet": ResNetCritic,
    "R3GAN": r3gan,
    "thesis": thesis,
}


class _TimedBlock(nn.Module):
    def __init__(self, inputs: int, width: int, embedding: int) -> None:
        super().__init__()
        self.a = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, width, 3, 1, 1))
        self.b = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1))
        self.time = nn.Linear(embedding, width)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.b(self.a(x) + self.time(time)[:, :, None, None]) + self.shortcut(x)


class UNet(nn.Module):
    """A small one for diffusion, of images and their times [n]."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        widths, embedding = [width, 2 * width, 3 * width], 4 * width
        pairs = list(itertools.pairwise(widths))
        self.time = nn.Sequential(nn.Linear(1, embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU())
        self.first = nn.Conv2d(channels, width, 3, 1, 1)
        self.down = nn.ModuleList(_TimedBlock(a, a, embedding) for a, _ in pairs)
        self.halve = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairs)
        self.middle = _TimedBlock(widths[-1], widths[-1], embedding)
        self.enlarge = nn.ModuleList(nn.Conv2d(b, a, 3, 1, 1) for a, b in reversed(pairs))
        self.up = nn.ModuleList(_TimedBlock(2 * a, a, embedding) for a, _ in reversed(pairs))
        self.last = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, channels, 3, 1, 1))

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        time, x, skips = self.time(times[:, None]), self.first(x), []
        for block, halve in zip(self.down, self.halve, strict=True):
            skips.append(block(x, time))
            x = halve(skips[-1])
        x = self.middle(x, time)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(F.interpolate(x, scale_factor=2)), skips.pop()], 1), time)
        return self.last(x)
