"""One picture in any form: a path, bytes, a file object, a PIL image, an array, a tensor or a Hugging Face row."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from .decoding import decode_file, decode_image
from .depth import Decoded, from_16_bits
from .errors import InputError, listed
from .preprocess import Array, as_nhwc, require_size

PATH = (str, os.PathLike)
BYTES = (bytes, bytearray, memoryview)
IMAGE_KEYS = ("image", "img", "images", "pixel_values", "x", "jpg", "png")
MAX_FILE_BYTES = 2**31


class UnreadableError(InputError):
    """Why a file or a PIL image cannot be decoded. It can also stand in for a file that could not be fetched."""


DETACHED = (str, bytes, os.PathLike, UnreadableError)


def is_encoded(picture: Any) -> bool:
    """Whether this is one picture that is not an array."""
    return isinstance(picture, (*PATH, *BYTES, Image.Image, Mapping)) or hasattr(picture, "read")


def as_array(values: Any) -> Array:
    if hasattr(values, "detach"):  # a tensor, on any device. NumPy has no bfloat16
        values = values.detach().cpu()
        return (values.float() if "bfloat16" in str(values.dtype) else values).numpy()
    return np.asarray(values)


def picture_of(row: Mapping[str, Any]) -> Any:
    """The picture in a row, or in the {"bytes", "path"} that stands for an undecoded one."""
    for key in (*IMAGE_KEYS, "bytes", "path"):
        if row.get(key) is not None:
            return row[key]
    keys = listed([str(key) for key in row]) or "nothing"
    raise InputError(f"a row holds {keys}, but no picture; put it under the key image")


def detached(picture: Any) -> Any:
    """As a path, bytes, a PIL image or an array, which any thread can decode without moving in a shared file."""
    if isinstance(picture, DETACHED):
        return picture
    if isinstance(picture, Mapping):
        return detached(picture_of(picture))
    if isinstance(picture, BYTES):
        return bytes(picture)
    if isinstance(picture, Image.Image):
        file = getattr(picture, "fp", None)  # Pillow lets go of the file once it has loaded the pixels
        return picture if file is None or picture.tell() else detached(file)
    if not hasattr(picture, "read"):
        return as_array(picture)
    if getattr(picture, "closed", False):
        raise InputError("an image's file is closed; keep it open, or give its path")
    if hasattr(picture, "seekable") and picture.seekable():
        picture.seek(0)
    if not isinstance(picture.read(0), bytes):
        raise InputError("an image's file is open as text; open it with mode 'rb'")
    return picture.read(MAX_FILE_BYTES + 1)


def decode(picture: Any, side: int, bits: int | None) -> Decoded:
    """Any one picture as [height, width, 1, 3 or 4]. A large JPEG shrinks, to no less than `side` pixels a side."""
    picture = detached(picture)
    if isinstance(picture, UnreadableError):
        raise picture
    if isinstance(picture, np.ndarray):
        return decode_array(_as_hwc(picture), bits)
    try:
        if isinstance(picture, Image.Image):
            return decode_image(picture, bits)
        return decode_file(_content(picture), side, bits)
    except ImportError:
        raise
    except Exception as error:  # each decoder has its own errors for a damaged file
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableError(" ".join(reason.split())) from error


def decode_array(values: Array, bits: int | None) -> Decoded:
    """`values` is [..., height, width, channels]."""
    require_size(values.shape[-2], values.shape[-3])
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return from_16_bits(values, bits)
    return Decoded(values)


def _as_hwc(values: Array) -> Array:
    if values.ndim == 2 and values.size:
        return values[..., None]
    if values.ndim != 3:
        raise InputError(f"the shape {values.shape} is not one image; give HW, HWC or CHW with 1, 3 or 4 channels")
    return as_nhwc(values[None])[0]


def _content(file: Any) -> bytes:
    if isinstance(file, bytes):
        require_file_size(len(file))
        return file
    with open(os.path.expanduser(file), "rb", buffering=0) as opened:
        require_file_size(os.fstat(opened.fileno()).st_size)
        return opened.read()


def require_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"it is too large: the limit is {MAX_FILE_BYTES >> 30} GiB a file")
