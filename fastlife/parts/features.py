"""Feature extractors for Fréchet distances: NCHW images in [0, 1] to rows of numbers."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.errors import InputError
from fastlife.ops import Moments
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


def _pretrained(name: str, device: torch.device) -> Extractor:
    try:
        import timm
    except ImportError as error:
        raise InputError(f"the features {name!r} need timm; run pip install timm, or use appearance") from error
    model, _, side = name.partition("@")
    if not timm.is_model(model) or not (side == "" or side.isdecimal()):
        raise InputError(f"unknown features {name!r}; use appearance, pixels or a timm model, such as resnet18@64")
    try:
        network = timm.create_model(model, pretrained=True, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise InputError(f"the weights of {model} could not be loaded; check the name and the network") from error
    settings = timm.data.resolve_model_data_config(network)
    mean, deviation = (torch.tensor(settings[key], device=device).view(1, 3, 1, 1) for key in ("mean", "std"))
    network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    size = int(side or settings["input_size"][1])

    def extract(images: Tensor) -> Tensor:
        batches = images.expand(-1, 3, -1, -1).split(max(1, 2**20 // size**2))
        return torch.cat([network((F.interpolate(x, size, mode="bilinear") - mean) / deviation) for x in batches])

    return extract


def extractor(features: str | Extractor, device: torch.device) -> Extractor:
    """`features` is appearance, pixels, a timm model with an optional @side, or the user's own."""
    if isinstance(features, nn.Module):
        return features.to(device).eval()
    if features == OWN_MODULE:
        raise InputError(
            "this run compares images with your own module; open it with fastlife.load(run, features=module)"
        )
    if isinstance(features, str):
        return {"appearance": appearance, "pixels": pooled}.get(features) or _pretrained(features, device)
    return features


@torch.no_grad()
def extract(function: Extractor, images: Tensor) -> Tensor:
    """On the CPU, where the small eigenproblems that follow are quickest."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return function(images).flatten(1).float().cpu()


def rows(function: Extractor, pixels: Array, device: torch.device) -> Tensor:
    return torch.cat([extract(function, x) for x in tensors(pixels, device)])


def moments(function: Extractor, pixels: Array, device: torch.device) -> Moments:
    return Moments.of(rows(function, pixels, device))
