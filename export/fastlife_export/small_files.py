"""A short cut for small, plain PNG and JPEG files, where Pillow spends far longer on the header than on the pixels.

imagecodecs gives the same values. Whatever is in doubt, or fails here, is left to Pillow.
"""

import struct

import imagecodecs

from .preprocess import Array
from .stripping import JPEG, PNG, jpeg_segments, without_metadata

SMALL_SIDE = 255  # too small for a JPEG to be decoded at a fraction of its size
PLAIN_PNG_MODES = (
    b"\x08\x00\0\0\0",
    b"\x08\x02\0\0\0",
    b"\x08\x06\0\0\0",
)  # 8 bits of grey, RGB or RGBA, not interlaced
PNG_EXTRAS = (b"tRNS", b"eXIf", b"adobe.xmp", b"Raw profile")  # transparency, and where an orientation may be
PLAIN_JPEG_FRAMES = (0xC0, 0xC2)  # baseline and progressive
PLAIN_JPEG_MARKERS = {0xC4, 0xDB, 0xDD, 0xE0, 0xFE, *PLAIN_JPEG_FRAMES}  # tables, restarts, JFIF and comments
JPEG_END = b"\xff\xd9"


def decode_small(data: bytes) -> Array | None:
    """[height, width, 1, 3 or 4], or None if the file is not small and plain."""
    try:
        if data.startswith(PNG) and _is_plain_png(data):
            values = imagecodecs.png_decode(data if data[37:41] == b"IDAT" else without_metadata(data))
        elif data.startswith(JPEG) and _is_plain_jpeg(data):
            values = imagecodecs.jpeg8_decode(data)
        else:
            return None
    except (RuntimeError, ValueError, struct.error):
        return None
    return values if values.ndim == 3 else values[..., None]


def _is_plain_png(data: bytes) -> bool:
    width, height, mode = struct.unpack_from(">II5s", data, 16)
    return max(width, height) <= SMALL_SIDE and mode in PLAIN_PNG_MODES and not any(map(data.__contains__, PNG_EXTRAS))


def _is_plain_jpeg(data: bytes) -> bool:
    small = False
    for marker, start, _ in jpeg_segments(data):
        if marker not in PLAIN_JPEG_MARKERS:
            return False
        if marker in PLAIN_JPEG_FRAMES:
            depth, height, width, channels = struct.unpack_from(">BHHB", data, start + 4)
            if depth != 8 or channels not in (1, 3) or max(width, height) > SMALL_SIDE:
                return False
            small = True
    return small and data.endswith(JPEG_END)
