"""The student's loss on photographs. The plain squared error is content with a blur."""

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
    weights = weights.maximum(torch.tensor(LIGHTEST[:channels]).view(-1, 1, 1))
    weights = weights.clamp(max=HEAVIEST)[None].contiguous(memory_format=torch.channels_last)
    return cosines(side).to(device), cosines(channels).to(device), weights.to(device)


def spectral_error(output: Tensor, images: Tensor) -> Tensor:
    """[n] the squared error, with detail and colour counting for more."""
    along_side, along_channels, weights = _bases_and_weights(images.shape[2], images.shape[1], images.device)
    return (weights * transformed(output - images, along_side, along_channels).square()).sum((1, 2, 3))


def spectral_loss(output: Tensor, images: Tensor) -> Tensor:
    """[n]. It grows ever more slowly with the error, so that a few striking images do not rule a batch."""
    usual = USUAL_ERROR * images[0].numel()
    return 2 * usual * (spectral_error(output, images) / usual).log1p()
