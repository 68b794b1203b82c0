"""timm's pretrained networks as feature extractors. A name is MODEL[.TAG][@SIDE], and the tag picks the weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife import ops
from fastlife.errors import InputError

MAX_SIDE = 2048


class WeightsError(InputError):
    """A model's weights cannot be had."""


def pinned(name: str) -> str:
    """The name with its tag. Which tag is a model's default changes between timm's releases."""
    import timm

    model, at, side = name.partition("@")
    settings = timm.models.get_pretrained_cfg(model.partition(".")[0])
    if settings is None:
        raise InputError(f"unknown features {name!r}; use appearance, pixels or a timm model, such as resnet18@64")
    if at and not (side.isdecimal() and 1 <= int(side) <= MAX_SIDE):
        raise InputError(f"the side in {name!r} must be from 1 to {MAX_SIDE} pixels")
    return name if "." in model or not settings.tag else f"{model}.{settings.tag}{at}{side}"


def create(name: str, download: bool = True) -> tuple[nn.Module, int, tuple[float, ...], tuple[float, ...]]:
    """The model without its classifier, its side, and the mean and deviation that it wants taken off its inputs."""
    import timm

    model, _, side = pinned(name).partition("@")
    try:
        settings: Any = timm.models.get_pretrained_cfg(model)
        size = int(side or settings.input_size[1])
        resized: dict[str, Any] = (
            {"img_size": size} if settings.fixed_input_size and size != settings.input_size[1] else {}
        )
        unfit = InputError(f"{model} cannot read images of {size} pixels; its own side is {settings.input_size[1]}")
        network = timm.create_model(model, pretrained=download, num_classes=0, **resized)
    except (AssertionError, TypeError, ValueError, ZeroDivisionError) as error:
        raise unfit from error
    except (OSError, RuntimeError) as error:
        raise WeightsError(
            f"the weights of {model} could not be downloaded from the Hugging Face Hub; "
            "check its tag, the network and HF_HUB_OFFLINE"
        ) from error
    network.to(memory_format=torch.channels_last).eval().requires_grad_(False)
    if download:
        try:
            network(torch.zeros(1, 3, size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise unfit from error
    return network, size, tuple(settings.mean), tuple(settings.std)


def extractor(name: str, device: torch.device, backend: str = "auto") -> Callable[[Tensor], Tensor]:
    network, size, *statistics = create(name)
    mean, deviation = (torch.tensor(values, device=device).view(1, 3, 1, 1) for values in statistics)
    network.to(device)

    def normalised(images: Tensor) -> Tensor:
        return (F.interpolate(images, size, mode="bilinear") - mean) / deviation

    def extract(images: Tensor) -> Tensor:
        batches = images.expand(-1, 3, -1, -1).split(max(1, 2**20 // size**2))
        return torch.cat([ops.forward(network, normalised(x), backend) for x in batches])

    return extract
