"""A Gaussian model of images: independent coefficients in a cosine basis, each with a variance of its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WHITENING = 0.1  # from 0 to 1: how far the coefficients are scaled towards equal variance
UNIT_SIDE = 32  # whose mean variance is 1. At other sides the coarse coefficients have the same variances as there
FLOOR = 1e-5  # of a variance; about that of rounding to 8 bits


def cosines(count: int) -> Tensor:
    """[frequencies, positions] the orthonormal basis of the discrete cosine transform."""
    index = torch.arange(count, dtype=torch.float64)
    return F.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / count), dim=1).float()


def transformed(x: Tensor, along_side: Tensor, along_channels: Tensor) -> Tensor:
    """Multiplies each axis of images by its matrix."""
    n, channels, side, _ = x.shape
    with torch.autocast(x.device.type, enabled=False):
        rows = x.permute(0, 2, 3, 1).reshape(n, side, side * channels)
        rows = along_side @ (rows @ torch.kron(along_side.contiguous(), along_channels.contiguous()).T)
    return rows.view(n, side, side, channels).permute(0, 3, 1, 2)


class Spectrum(nn.Module):
    """Coefficients have the shape of images. They are centred, and scaled so that fine detail counts for more."""

    side_basis: Tensor
    channel_basis: Tensor  # brightness, and then two axes of colour
    colour: Tensor  # the mean of each channel
    scale: Tensor
    variance: Tensor  # of the scaled coefficients

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("side_basis", cosines(size))
        self.register_buffer("channel_basis", cosines(channels))
        self.register_buffer("colour", torch.zeros(1, channels, 1, 1))
        for name in ("scale", "variance"):
            self.register_buffer(name, torch.ones(1, channels, size, size).to(memory_format=torch.channels_last))

    def fit(self, images: Tensor) -> None:
        self.colour.copy_(images.mean((0, 2, 3), keepdim=True))
        variance = self.analysed(images - self.colour).square().mean(0, keepdim=True) + FLOOR
        scale = variance ** (WHITENING / 2)
        self.scale.copy_(scale * (variance / scale**2).mean().sqrt() * images.shape[2] / UNIT_SIDE)
        self.variance.copy_(variance / self.scale**2)

    def is_detail(self) -> Tensor:
        """[side, side] false for the four lowest frequencies, which hold an image's overall colour and shading."""
        frequency = torch.arange(len(self.side_basis), device=self.side_basis.device)
        return torch.maximum(frequency[:, None], frequency) >= 2

    def analysed(self, x: Tensor) -> Tensor:
        """The orthonormal transform alone."""
        return transformed(x, self.side_basis, self.channel_basis)

    def synthesised(self, coefficients: Tensor) -> Tensor:
        """Its inverse."""
        return transformed(coefficients, self.side_basis.T, self.channel_basis.T)

    def coefficients(self, images: Tensor) -> Tensor:
        return self.analysed(images - self.colour) / self.scale

    def images(self, coefficients: Tensor) -> Tensor:
        return self.synthesised(coefficients * self.scale) + self.colour
