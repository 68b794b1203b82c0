"""Weighing a photograph's detail and colour as much as its coarse shading, which rules the plain squared error."""

import functools

import torch
from torch import Tensor

from fastlife.nn.spectrum import cosines, transformed

CHANNEL_WEIGHTS = (1.0, 3.0, 5.0)  # brightness, and the two axes of colour
LIGHTEST = (0.0, 6.0, 12.0)  # for each of those. With less, a short training never learns green
HEAVIEST = 30.0
USUAL_ERROR = 1 / 30  # for each value of an image


@functools.cache
def _bases_and_weights(side: int, channels: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A coefficient's weight is about the inverse of its deviation in photographs."""
    frequency = torch.arange(side).float()
    weights = (1 + frequency[:, None].hypot(frequency)) / 2 * torch.tensor(CHANNEL_WEIGHTS[:channels]).view(-1, 1, 1)
    weights = weights.clamp(max=HEAVIEST)[None].contiguous(memory_format=torch.channels_last)
    return cosines(side).to(device), cosines(channels).to(device), weights.to(device)


@functools.cache
def _error_weights(side: int, channels: int, device: torch.device) -> Tensor:
    lightest = torch.tensor(LIGHTEST[:channels], device=device).view(-1, 1, 1)
    return _bases_and_weights(side, channels, device)[2].maximum(lightest)


def whitened(images: Tensor) -> Tensor:
    """About grey, with each coefficient multiplied by its weight."""
    along_side, along_channels, weights = _bases_and_weights(images.shape[2], images.shape[1], images.device)
    coefficients = transformed(images - 0.5, along_side, along_channels)
    return transformed(weights * coefficients, along_side.T, along_channels.T)


def spectral_error(output: Tensor, images: Tensor) -> Tensor:
    """[n] the squared error, with detail and colour counting for more."""
    form = images.shape[2], images.shape[1], images.device
    along_side, along_channels, _ = _bases_and_weights(*form)
    return (_error_weights(*form) * transformed(output - images, along_side, along_channels).square()).sum((1, 2, 3))


def spectral_loss(output: Tensor, images: Tensor) -> Tensor:
    """[n]. It grows ever more slowly with the error, so that a few striking images do not rule a batch."""
    usual = USUAL_ERROR * images[0].numel()
    return 2 * usual * (spectral_error(output, images) / usual).log1p()
