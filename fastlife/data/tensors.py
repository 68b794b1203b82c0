"""Stored pixels as the tensors that networks read."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastlife.types import Array


def to_tensor(pixels: Array | Tensor, device: torch.device) -> Tensor:
    """NHWC uint8 or float32 to NCHW floats in channels-last memory."""
    x = (pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)).to(device).permute(0, 3, 1, 2)
    return x / 255 if x.dtype == torch.uint8 else x


def tensors(pixels: Array, device: torch.device, values: int = 2**20) -> Iterator[Tensor]:
    """In batches of about `values` numbers."""
    step = max(1, values // pixels[0].size)
    return (to_tensor(pixels[start : start + step], device) for start in range(0, len(pixels), step))


def to_pixels(images: Tensor) -> Array:
    """NCHW floats to NHWC uint8."""
    return (255 * images.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).numpy(force=True)


def batch_size(side: int) -> int:
    """For drawing or decoding images of this side, without gradients."""
    return 2**18 // side**2
