"""From image files and arrays to pixels. Training and the runtime both use this module."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from .errors import InputError

Array = NDArray[Any]
DESCRIPTION = {
    "orientation": "EXIF",
    "alpha": "over white",
    "grey": "ITU-R 601 luma; repeated for three channels",
    "resize": "Pillow bilinear on 8-bit values, across and then down, to a square, without cropping",
    "layout": "NCHW float32 in [0, 1]",
}


def read_image(path: str | os.PathLike[str], size: int, channels: int) -> Array:
    """One file as uint8 [size, size, channels]."""
    try:
        with Image.open(path) as file:
            file.draft(None, (8 * size, 8 * size))  # a large JPEG decodes at a fraction of its size
            pixels = np.asarray(_plain(ImageOps.exif_transpose(file)))
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large; shrink it ({error})") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an image; convert or remove it ({error})") from error
    return fit(pixels.reshape(1, *pixels.shape[:2], -1), size, channels)[0]


def _plain(image: Image.Image) -> Image.Image:
    """In mode L, RGB or RGBA."""
    if image.mode == "F":
        return Image.fromarray(to_uint8(_checked(np.asarray(image))))
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise InputError("its values do not fit 16 bits")
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], 65535, values)
        return Image.fromarray(np.rint(values / 257).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB")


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


def _checked(values: Array) -> Array:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "fb":
        raise InputError(f"the images are {values.dtype}; give uint8, or floats in [0, 1]")
    if values.size:
        low, high = values.min(), values.max()
        if np.isnan(low):
            raise InputError("the images hold NaN; remove or fill those values")
        if low < -1e-6 or high > 1 + 1e-6:
            raise InputError(f"the images' values run from {low:g} to {high:g}; scale floats to [0, 1], or give uint8")
    return values.astype(np.float32, copy=False)


def to_uint8(pixels: Array) -> Array:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def fit(pixels: Array, size: int, channels: int) -> Array:
    """NHWC images as [n, size, size, channels]: uint8, except that floats which fit already are not rounded."""
    pixels = _checked(pixels)
    if pixels.shape[1:3] != (size, size) or pixels.shape[3] not in (1, channels):
        n, height, width, depth = pixels.shape
        tall = to_uint8(pixels).reshape(n * height, width, depth)  # the whole batch as one picture
        image = Image.fromarray(tall[..., 0] if depth == 1 else tall)
        if depth == 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert("L" if 1 in (depth, channels) else "RGB")
        # One axis at a time keeps the images apart, and fixes an order that differs between Pillow versions.
        across = np.asarray(image.resize((size, n * height), Image.Resampling.BILINEAR))
        wide = across.reshape(n, height, *across.shape[1:]).swapaxes(0, 1).reshape(height, n * size, *across.shape[2:])
        down = np.asarray(Image.fromarray(wide).resize((n * size, size), Image.Resampling.BILINEAR))
        pixels = down.reshape(size, n, size, -1).swapaxes(0, 1)
    return np.ascontiguousarray(pixels) if pixels.shape[3] == channels else np.concatenate([pixels] * channels, 3)
