"""Families of networks. Each has a reader (critic, encoder, classifier) and a writer (generator, decoder)."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from fastlife.config import Config, unknown
from fastlife.ops.plain import PixelFlatten, PixelUnflatten

Builder = Callable[[int, int, int, int], nn.Sequential]  # size, channels, width, vector length


class Family(NamedTuple):
    """A reader ends with, and a writer starts with, an nn.Linear: that is where they grow."""

    reader: Builder  # images -> vectors
    writer: Builder  # vectors -> images in [0, 1]
    classifier: Builder | None = None  # images -> logits, where the reader is not the best at that


def _ready(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _widths(size: int, width: int) -> list[int]:
    """Channels at half the size, a quarter, ... 4x4. Larger images add narrower layers on the outside."""
    return [max(min(width, 16), 4 * width >> level) for level in reversed(range(size.bit_length() - 3))]


def conv_reader(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    pairs = itertools.pairwise([channels, *_widths(size, width)])
    layers = [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2))]
    return _ready(*layers, PixelFlatten(), nn.Linear(64 * width, outputs))


def conv_writer(size: int, channels: int, width: int, inputs: int) -> nn.Sequential:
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


def thesis_reader(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    """The thesis's critic and encoder at width 32."""
    pairs = itertools.pairwise([channels, 2 * width, 4 * width, 8 * width, 16 * width])
    layers = [layer for a, b in pairs for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.LeakyReLU(0.2))]
    dense = nn.Linear(16 * width * (size // 16) ** 2, 32 * width)
    return _ready(*layers, PixelFlatten(), dense, nn.LeakyReLU(0.2), nn.Linear(32 * width, outputs))


def thesis_writer(size: int, channels: int, width: int, inputs: int) -> nn.Sequential:
    """The thesis's generator at width 32."""
    wide, side = 8 * width, size // 4
    layers = [layer for s in (2, 1, 2, 1) for layer in (nn.ConvTranspose2d(wide, wide, 3, s, 1, s - 1), nn.ReLU())]
    start = nn.Linear(inputs, wide * side**2), PixelUnflatten(wide, side), nn.ReLU()
    return _ready(*start, *layers, nn.ConvTranspose2d(wide, channels, 3, 1, 1), nn.Sigmoid())


def mlp_reader(size: int, channels: int, width: int, outputs: int) -> nn.Sequential:
    """CYCLE-CVAE's encoder at width 32."""
    return _ready(PixelFlatten(), nn.Linear(size**2 * channels, 8 * width), nn.ReLU(), nn.Linear(8 * width, outputs))


def mlp_writer(size: int, channels: int, width: int, inputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, 8 * width), nn.ReLU()
    return _ready(*hidden, nn.Linear(8 * width, size**2 * channels), PixelUnflatten(channels, size), nn.Sigmoid())


NETWORKS = {
    "conv": Family(conv_reader, conv_writer, conv_classifier),
    "thesis": Family(thesis_reader, thesis_writer),
    "mlp": Family(mlp_reader, mlp_writer),
}


def family(name: str) -> Family:
    if name not in NETWORKS:
        raise unknown("network", name, NETWORKS)
    return NETWORKS[name]


def classifier_for(config: Config, labels: int) -> nn.Sequential:
    found = family(config.network)
    build = found.classifier if config.classifier == "own" and found.classifier else found.reader
    return build(config.size, config.channels, config.classifier_width, labels)


@torch.no_grad()
def start_at(writer: nn.Module, colour: torch.Tensor) -> None:
    """Starting from grey, a network overshoots towards a bright or dark set of images, and its sigmoid saturates."""
    last = [layer for layer in writer.modules() if list(layer.parameters(recurse=False))][-1]
    bias = getattr(last, "bias", None)
    if bias is not None and len(bias) % len(colour) == 0:
        bias.copy_(colour.logit(0.02).repeat(len(bias) // len(colour)))
