"""timm's pretrained networks as feature extractors. A name is MODEL[.TAG][@SIDE], and the tag picks the weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.errors import InputError

MAX_SIDE = 2048


def _timm(name: str) -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError(f"the features {name!r} need timm; run pip install timm, or use appearance") from error
    return timm


def pinned(name: str) -> str:
    """The name with its tag. Which tag is a model's default changes between timm's releases."""
    model, at, side = name.partition("@")
    settings = _timm(name).models.get_pretrained_cfg(model.partition(".")[0])
    if settings is None:
        raise InputError(f"unknown features {name!r}; use appearance, pixels or a timm model, such as resnet18@64")
    if at and not (side.isdecimal() and 1 <= int(side) <= MAX_SIDE):
        raise InputError(f"the side in {name!r} must be from 1 to {MAX_SIDE} pixels")
    return name if "." in model or not settings.tag else f"{model}.{settings.tag}{at}{side}"


def extractor(name: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    timm = _timm(name)
    model, _, side = pinned(name).partition("@")
    try:
        settings = timm.models.get_pretrained_cfg(model)
        size = int(side or settings.input_size[1])
        resized = {"img_size": size} if settings.fixed_input_size and size != settings.input_size[1] else {}
        unfit = InputError(f"{model} cannot read images of {size} pixels; its own side is {settings.input_size[1]}")
        network = timm.create_model(model, pretrained=True, num_classes=0, **resized)
    except (AssertionError, TypeError, ValueError, ZeroDivisionError) as error:
        raise unfit from error
    except (OSError, RuntimeError) as error:
        raise InputError(f"the weights of {model} could not be loaded; check the name and the network") from error
    mean, deviation = (torch.tensor(values, device=device).view(1, 3, 1, 1) for values in (settings.mean, settings.std))
    network.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)

    def extract(images: Tensor) -> Tensor:
        batches = images.expand(-1, 3, -1, -1).split(max(1, 2**20 // size**2))
        return torch.cat([network((F.interpolate(x, size, mode="bilinear") - mean) / deviation) for x in batches])

    try:
        extract(mean)  # one image of one pixel
    except (AssertionError, RuntimeError, ValueError) as error:
        raise unfit from error
    return extract
