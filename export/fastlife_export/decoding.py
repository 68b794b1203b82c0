"""From the bytes of an image file, or a PIL image, to upright values. Rare formats' libraries load on first use."""

import io

import imagecodecs
import numpy as np
from PIL import Image

from .depth import Decoded, from_16_bits
from .errors import InputError
from .orientation import orientation_of, upright
from .preprocess import checked, require_size, to_uint8
from .small_files import decode_small
from .stripping import PNG, without_metadata

TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # in a PNG's header: 16 bits of RGB, grey and alpha, or RGBA


def decode_file(data: bytes, side: int, bits: int | None) -> Decoded:
    """A large JPEG decodes at a fraction of its size, but keeps at least `side` pixels a side."""
    values = decode_small(data)
    if values is not None:
        return Decoded(values)
    if data.startswith(TIFF):
        from .tiff import read_tiff

        decoded = read_tiff(data, bits)
        if decoded is not None:
            return decoded
    elif data[4:8] == b"ftyp" and data[8:12] in HEIF_BRANDS:
        import pi_heif

        pi_heif.register_heif_opener()
    elif data.startswith(PNG) and data[24:26] in DEEP_COLOUR:
        return _deep_colour_png(without_metadata(data), bits)
    try:
        image = _loaded(data, side)
    except (OSError, SyntaxError, ValueError):
        bare = without_metadata(data)
        if bare == data:
            raise
        image = _loaded(bare, side)
    return decode_image(image, bits)


def _opened(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise InputError("it is damaged, or in no known format" if data else "it is empty") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"it is too large: {error}") from None
    require_size(*image.size)
    return image


def _loaded(data: bytes, side: int) -> Image.Image:
    image = _opened(data)
    if min(image.size) >= 2 * side:
        image.draft(None, (side, side))
    image.load()
    return image


def _deep_colour_png(data: bytes, bits: int | None) -> Decoded:
    """Pillow would keep only the high byte of each value."""
    orientation = orientation_of(_loaded(data, side=1))
    values = imagecodecs.png_decode(data)
    if values.shape[2] == 2:
        values = values[..., [0, 0, 0, 1]]
    return from_16_bits(upright(values, orientation), bits)


def decode_image(image: Image.Image, bits: int | None) -> Decoded:
    """[height, width, 1, 3 or 4]"""
    require_size(*image.size)
    if not min(image.size):
        raise InputError("it has no pixels")
    image.load()  # this turns a TIFF upright, and clears its orientation
    orientation = orientation_of(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        values = np.atleast_3d(np.asarray(image))
        if "transparency" in image.info:
            alpha = np.where(values == image.info["transparency"], 0, 65535)
            values = np.concatenate([values, values, values, alpha], 2)
        return from_16_bits(upright(values, orientation), bits)
    if image.mode == "F":
        values = to_uint8(checked(np.asarray(image)))
    else:
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        values = np.asarray(image if image.mode == mode else image.convert(mode))
    return Decoded(upright(values.reshape(image.height, image.width, -1), orientation))
