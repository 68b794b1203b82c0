"""TIFF files, by what their headers say of depth, sign, polarity, bands and pages."""

import io
import math
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from .depth import Decoded, from_16_bits, require_unsigned, scaled
from .errors import InputError
from .orientation import upright
from .preprocess import Array, checked, require_size, to_uint8

MAX_PAGES = 64  # room for the channels of one picture at every level of a pyramid
ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)


def read_tiff(data: bytes, bits: int | None) -> Decoded | None:
    """None for an ordinary picture, which Pillow reads well."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = _only_picture(file)
        page = series.keyframe
        require_size(page.imagewidth, page.imagelength)
        require_size(page.tilewidth, page.tilelength * page.tiledepth)
        bands = math.prod(series.shape) // (page.imagewidth * page.imagelength)
        if _is_ordinary(page, bands):
            return None
        values = _bands_last(series, bands)
        decoded = _in_8_bits(values, page, bits)
        plain = _plain(decoded.values, page)
        return Decoded(upright(plain, page.tags.valueof("Orientation")), decoded.peak)


def _only_picture(file: Any) -> Any:
    """Channels may lie on pages of their own, and previews are passed over. Anything more is a stack."""
    count = len(file.pages)
    if not count:
        raise InputError("it is cut short, or has no pages")
    if count <= MAX_PAGES:
        first, *others = file.series
        count = math.prod(size for axis, size in zip(first.axes, first.shape, strict=True) if axis not in "YXSC")
        count += sum(not _is_preview(other.keyframe, first.keyframe) for other in others)
    if count > 1:
        raise InputError(f"it is a stack of {count:,} pages, not marked as channels: save one picture a file")
    return first


def _is_preview(page: Any, main: Any) -> bool:
    return page.is_reduced or page.is_mask or 2 * page.imagewidth <= main.imagewidth


def _is_ordinary(page: Any, bands: int) -> bool:
    if page.photometric not in (*GREY, PHOTOMETRIC.RGB):  # a palette, CMYK, YCbCr or Lab
        return bands == page.samplesperpixel
    shallow = page.dtype is not None and page.dtype.kind in "ub" and page.bitspersample in (1, 2, 4, 8)
    return shallow and bands == (3 if page.photometric == PHOTOMETRIC.RGB else 1)


def _bands_last(series: Any, bands: int) -> Array:
    """[height, width, 1, 3 or 4]"""
    page = series.keyframe
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in ALPHAS
    colours = bands - has_alpha
    spare_band = page.photometric == PHOTOMETRIC.RGB and colours == bands == 4  # such as infrared
    if colours not in (1, 3) and not spare_band:
        raise InputError(f"it has {colours} bands: save one as grey, or three as colour")
    values = np.moveaxis(series.asarray(maxworkers=1), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
    values = values.reshape(page.imagelength, page.imagewidth, bands)
    if spare_band:
        return values[..., :3]
    return values[..., [0, 0, 0, 1]] if bands == 2 else values


def _in_8_bits(values: Array, page: Any, bits: int | None) -> Decoded:
    if values.dtype.kind not in "iu":
        return Decoded(to_uint8(checked(values)))
    require_unsigned(values)
    depth = int(np.max(page.bitspersample)) - (values.dtype.kind == "i")
    white = 2**depth - 1
    peak = int(values.max())
    if values.dtype.itemsize == 1 or depth < 15 or peak > max(white // 4, 65535):
        return Decoded(scaled(values, white))
    stated = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    if bits is None and stated in (2**10 - 1, 2**12 - 1, 2**14 - 1) and peak <= stated:
        bits = stated.bit_length()
    return from_16_bits(values, bits, min(white, 65535))


def _plain(values: Array, page: Any) -> Array:
    """With black as 0, and colour that is not multiplied by its alpha."""
    values = values.copy()
    colour = values[..., :3]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colour[:] = 255 - colour
    if values.shape[2] == 4 and page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
        alpha = np.maximum(values[..., 3:], 1)
        colour[:] = np.minimum(colour * np.uint16(255) // alpha, 255)
    return values
