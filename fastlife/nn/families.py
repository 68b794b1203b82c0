"""Families of networks, as runs of plain layers so that a bank takes them in one pass."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from fastlife.nn.pixels import PixelFlatten, PixelUnflatten

Builder = Callable[[int, int, int, int], nn.Sequential]  # size, channels, width, vector length


class Family(NamedTuple):
    """An encoder ends with, and a decoder starts with, an nn.Linear: that is where they grow."""

    encoder: Builder  # images -> vectors; critics too
    decoder: Builder  # vectors -> images in [0, 1]; generators too
    classifier: Builder | None = None  # images -> logits, where the encoder is not the best at that


def _ready(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _widths(size: int, width: int) -> list[int]:
    """Channels at half the size, a quarter, ... 4x4. Larger images add narrower layers on the outside."""
    return [max(min(width, 16), 4 * width >> level) for level in reversed(range(size.bit_length() - 3))]


def conv_encoder(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    pairs = itertools.pairwise([channels, *_widths(size, width)])
    layers = [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2))]
    return _ready(*layers, PixelFlatten(), nn.Linear(64 * width, outputs))


def conv_decoder(size: int, channels: int, width: int, inputs: int) -> nn.Sequential:
    pairs = itertools.pairwise([*reversed(_widths(size, width)), channels])
    layers = [layer for a, b in pairs for layer in (nn.LeakyReLU(0.2), nn.ConvTranspose2d(a, b, 4, 2, 1))]
    return _ready(nn.Linear(inputs, 64 * width), PixelUnflatten(4 * width, 4), *layers, nn.Sigmoid())


def conv_classifier(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    """It stops at 8x8 and goes on densely, which keeps the fine detail that tells near classes apart."""
    pairs = itertools.pairwise([channels, *_widths(size, width)[:-1]])
    layers = [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.02))]
    hidden = nn.Sequential(*layers, PixelFlatten(), nn.Linear(128 * width, 4 * width), nn.LeakyReLU(0.02))
    for parameter in hidden.parameters():
        (nn.init.kaiming_normal_ if parameter.ndim > 1 else nn.init.zeros_)(parameter)
    return _ready(*hidden, nn.Linear(4 * width, outputs))


def thesis_encoder(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    """The thesis's critic and encoder at width 32."""
    pairs = itertools.pairwise([channels, 2 * width, 4 * width, 8 * width, 16 * width])
    layers = [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.LeakyReLU(0.2))]
    dense = nn.Linear(16 * width * (size // 16) ** 2, 32 * width)
    return _ready(*layers, PixelFlatten(), dense, nn.LeakyReLU(0.2), nn.Linear(32 * width, outputs))


def thesis_decoder(size: int, channels: int, width: int, inputs: int) -> nn.Sequential:
    """The thesis's generator at width 32."""
    wide, side = 8 * width, size // 4
    layers = [layer for s in (2, 1, 2, 1) for layer in (nn.ConvTranspose2d(wide, wide, 3, s, 1, s - 1), nn.ReLU())]
    start = nn.Linear(inputs, wide * side**2), PixelUnflatten(wide, side), nn.ReLU()
    return _ready(*start, *layers, nn.ConvTranspose2d(wide, channels, 3, 1, 1), nn.Sigmoid())


def mlp_encoder(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    """CYCLE-CVAE's encoder at width 32."""
    return _ready(PixelFlatten(), nn.Linear(size**2 * channels, 8 * width), nn.ReLU(), nn.Linear(8 * width, outputs))


def mlp_decoder(size: int, channels: int, width: int, inputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, 8 * width), nn.ReLU()
    return _ready(*hidden, nn.Linear(8 * width, size**2 * channels), PixelUnflatten(channels, size), nn.Sigmoid())


NETWORKS = {
    "conv": Family(conv_encoder, conv_decoder, conv_classifier),
    "thesis": Family(thesis_encoder, thesis_decoder),
    "mlp": Family(mlp_encoder, mlp_decoder),
}
