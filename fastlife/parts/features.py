"""Feature extractors for Fréchet distances: NCHW images in [0, 1] to rows of numbers."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.errors import InputError
from fastlife.ops import Moments
from fastlife.parts import pretrained
from fastlife.precision import full_precision
from fastlife_export.preprocess import Array

Extractor = Callable[[Tensor], Tensor]
OWN_MODULE = "module"  # what a run records in place of the user's extractor
APPEARANCE = 148


def to_tensor(pixels: Array | Tensor, device: torch.device) -> Tensor:
    """NHWC uint8 or float32 to NCHW floats in channels-last memory."""
    x = (pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)).to(device).permute(0, 3, 1, 2)
    return x / 255 if x.dtype == torch.uint8 else x


def tensors(pixels: Array, device: torch.device, values: int = 2**20) -> Iterator[Tensor]:
    """In batches of about `values` numbers."""
    step = max(1, values // pixels[0].size)
    return (to_tensor(pixels[start : start + step], device) for start in range(0, len(pixels), step))


def pooled(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images.expand(-1, 3, -1, -1), 8).flatten(1)


def appearance(images: Tensor) -> Tensor:
    """Pooled brightness, colour, edges, mid-tones and saturation. It needs no weights and no download.

    The square roots spread out the values near zero, so that an image which is simpler than a set's own
    lies as far from it as a busier one. fastlife_export.graph builds the same function.
    """
    x = F.avg_pool2d(images, images.shape[2] // 32) if images.shape[2] > 32 else images
    red, green, blue = x.expand(-1, 3, -1, -1).unbind(1)
    grey, colour = ((red + green + blue) / 3)[:, None], torch.stack([red - green, blue - green], 1)
    across, down = F.pad(grey.diff(dim=3).abs(), (0, 1)), F.pad(grey.diff(dim=2).abs(), (0, 0, 0, 1))

    def root(values: Tensor, cell: int, weight: float) -> Tensor:
        return weight * (F.avg_pool2d(values, cell) + 1e-4).sqrt()

    groups = [
        F.avg_pool2d(grey, 4),
        F.avg_pool2d(colour, 8),
        root(torch.cat([across, down], 1), 8, 3.0),
        root(grey * (1 - grey), 8, 2.0),
        root(colour.abs().sum(1, keepdim=True), 16, 2.0),
    ]
    return torch.cat([group.flatten(1) for group in groups], 1)


BUILT_IN = {"appearance": appearance, "pixels": pooled}


def pinned(name: str) -> str:
    """A name that means the same features whichever timm is installed."""
    return name if name in (*BUILT_IN, OWN_MODULE) else pretrained.pinned(name)


def extractor(features: str | Extractor, device: torch.device) -> Extractor:
    """`features` is appearance, pixels, a timm model with an optional @side, or the user's own."""
    if isinstance(features, nn.Module):
        return features.to(device).eval()
    if features == OWN_MODULE:
        raise InputError(
            "this run compares images with your own module; open it with fastlife.load(run, features=module)"
        )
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
