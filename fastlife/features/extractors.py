"""Feature extractors for Fréchet distances: NCHW images in [0, 1] to rows of numbers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.data.tensors import tensors
from fastlife.errors import InputError
from fastlife.features.appearance import appearance
from fastlife.nn import pretrained
from fastlife.nn.backbones import OWN_MODULE
from fastlife.ops import Moments
from fastlife.precision import full_precision
from fastlife.types import Array

Extractor = Callable[[Tensor], Tensor]
BACKBONE = "backbone"  # the run's own


def pooled(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images.expand(-1, 3, -1, -1), 8).flatten(1)


BUILT_IN = {"appearance": appearance, "pixels": pooled}


def pinned(name: str) -> str:
    """A name that means the same features whichever timm is installed."""
    return name if name in (*BUILT_IN, OWN_MODULE, BACKBONE) else pretrained.pinned(name)


def extractor(features: str | Extractor, device: torch.device) -> Extractor:
    """`features` is appearance, pixels, a timm model with an optional @side, or the user's own."""
    if isinstance(features, nn.Module):
        return features.to(device).eval()
    if features == OWN_MODULE:
        raise InputError(
            "this run compares images with your own module; open it with fastlife.load(run, features=module)"
        )
    if features == BACKBONE:
        raise InputError("this run has no backbone to take features from; choose a backbone, or other features")
    if isinstance(features, str):
        return BUILT_IN.get(features) or pretrained.extractor(features, device)
    return features


@torch.no_grad()
def extract(function: Extractor, images: Tensor) -> Tensor:
    """On the CPU, where the small eigenproblems that follow are quickest."""
    with full_precision():
        return function(images).flatten(1).float().cpu()


def rows(function: Extractor, pixels: Array, device: torch.device) -> Tensor:
    return torch.cat([extract(function, x) for x in tensors(pixels, device)])


def moments(function: Extractor, pixels: Array, device: torch.device) -> Moments:
    return Moments.of(rows(function, pixels, device))


class Extractors:
    """A run's extractors by name, each loaded once."""

    def __init__(self, device: torch.device, users: Extractor | None = None) -> None:
        self.device = device
        self.loaded = {} if users is None else {OWN_MODULE: extractor(users, device)}

    def __getitem__(self, name: str) -> Extractor:
        name = pinned(name)
        if name not in self.loaded:
            self.loaded[name] = extractor(name, self.device)
        return self.loaded[name]
