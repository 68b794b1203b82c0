"""Checking arrays of pixels, and stretching them to a square. Training and the runtime both use this module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .errors import InputError

Array = NDArray[Any]
DESCRIPTION = {
    "orientation": "EXIF",
    "alpha": "over white",
    "grey": "ITU-R 601 luma; repeated for three channels",
    "resize": "Pillow bilinear on 8-bit values, across and then down, to a square, without cropping",
    "backbone_resize": "the same, but bicubic",
    "layout": "NCHW float32 in [0, 1]",
}
MAX_PIXELS = 2 * 89_478_485  # Pillow's limit for a file
MAX_SIDE = 65_535  # JPEG's limit


def require_size(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"an image of {width:,} x {height:,} pixels is too large: "
            f"the limit is {MAX_SIDE:,} a side and {MAX_PIXELS:,} in all; shrink it"
        )


def as_nhwc(array: Array) -> Array:
    """A view of NHW, NHWC or NCHW images as NHWC."""
    if array.ndim == 3 and min(array.shape[1:]) > 4:
        return array[..., None]
    if array.ndim == 4:
        first, last = array.shape[1] in (1, 3, 4), array.shape[3] in (1, 3, 4)
        if first and last:
            raise InputError(f"the shape {array.shape} could be NCHW or NHWC; images need more than 4 pixels a side")
        if (first or last) and 0 not in array.shape[1:]:
            return array.transpose(0, 2, 3, 1) if first else array
    raise InputError(
        f"the shape {array.shape} is not a batch of images; give NHW, NHWC or NCHW with 1, 3 or 4 channels "
        "(for a single image, add an axis in front)"
    )


def checked(values: Array) -> Array:
    """As uint8, or as float32 in [0, 1]."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "fb":
        raise InputError(f"the images are {values.dtype}; give uint8, uint16, or floats in [0, 1]")
    if values.size:
        low, high = values.min(), values.max()
        if np.isnan(low):
            raise InputError("the images hold NaN; remove or fill those values")
        if low < -1e-6 or high > 1 + 1e-6:
            raise InputError(f"the images' values run from {low:g} to {high:g}; scale floats to [0, 1], or give uint8")
    return values.astype(np.float32, copy=False)


def to_uint8(pixels: Array) -> Array:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def to_floats(pixels: Array) -> Array:
    """NHWC pixels as the NCHW floats that an ONNX graph reads."""
    values = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
    return values / np.float32(255) if values.dtype == np.uint8 else values


def concatenated(parts: Sequence[Array]) -> Array:
    """Floats stay floats only if every part holds them."""
    if any(part.dtype == np.uint8 for part in parts):
        parts = [to_uint8(part) for part in parts]
    return np.concatenate(parts)


def fit(pixels: Array, size: int, channels: int, resampling: Image.Resampling = Image.Resampling.BILINEAR) -> Array:
    """NHWC images as [n, size, size, channels]: uint8, except that floats which fit already are not rounded."""
    pixels = checked(pixels)
    if pixels.shape[1:3] != (size, size) or pixels.shape[3] not in (1, channels):
        n, height, width, depth = pixels.shape
        tall = to_uint8(pixels).reshape(n * height, width, depth)  # the whole batch as one picture
        image = Image.fromarray(tall[..., 0] if depth == 1 else tall)
        if depth == 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert("L" if 1 in (depth, channels) else "RGB")
        pixels = _stretched(image, n, size, resampling).reshape(n, size, size, -1)
    return np.ascontiguousarray(pixels) if pixels.shape[3] == channels else np.concatenate([pixels] * channels, 3)


def view(pixels: Array, side: int) -> Array:
    """What a backbone reads, as uint8 colour. Small images are recognised better after a bicubic stretch."""
    return to_uint8(fit(pixels, side, 3, Image.Resampling.BICUBIC))


def _stretched(tall: Image.Image, count: int, size: int, resampling: Image.Resampling) -> Array:
    """One axis at a time keeps the `count` images apart, and fixes an order that differs between Pillow versions."""
    narrow = tall.resize((size, tall.height), resampling)
    if count == 1:
        return np.array(narrow.resize((size, size), resampling))
    values = np.asarray(narrow)
    height = tall.height // count
    side_by_side = values.reshape(count, height, size, -1).swapaxes(0, 1)
    wide = Image.fromarray(side_by_side.reshape(height, count * size, *values.shape[2:]))
    low = np.asarray(wide.resize((count * size, size), resampling))
    return low.reshape(size, count, size, -1).swapaxes(0, 1)
