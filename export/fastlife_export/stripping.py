"""Taking the metadata out of a PNG or JPEG file, for when Pillow stumbles over it. The pixels are not touched."""

import struct
import zlib
from collections.abc import Iterator

PNG = b"\x89PNG\r\n\x1a\n"
JPEG = b"\xff\xd8\xff"
NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
APPLICATION_MARKERS = range(0xE0, 0xF0)
START_OF_SCAN = 0xDA
NEEDED_SEGMENTS = (b"Exif\0\0", b"Adobe")  # the orientation, and the colour space


def without_metadata(data: bytes) -> bytes:
    """Other formats come back as they are."""
    if data.startswith(PNG):
        return _bare_png(data)
    return _bare_jpeg(data) if data.startswith(JPEG) else data


def _bare_png(data: bytes) -> bytes:
    kept = bytearray(PNG)
    start = len(PNG)
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if not kind.isalpha():
            break
        chunk = data[start : start + length + 12]  # length, kind, content, checksum
        sound_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind in NEEDED_CHUNKS or sound_exif:
            kept += chunk
        start += len(chunk)
    return bytes(kept)


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the pixels."""
    start = 2
    while start + 4 <= len(data):
        lead, marker, length = struct.unpack_from(">BBH", data, start)
        if lead != 0xFF or marker == START_OF_SCAN:
            return
        end = start + length + 2
        yield marker, start, end
        start = end


def _bare_jpeg(data: bytes) -> bytes:
    kept = bytearray(data[:2])
    end = 2
    for marker, start, end in jpeg_segments(data):
        if marker not in APPLICATION_MARKERS or data.startswith(NEEDED_SEGMENTS, start + 4):
            kept += data[start:end]
    return bytes(kept) + data[end:]
