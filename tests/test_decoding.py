"""Deep files, phone files and damaged metadata."""

import base64
import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from fastlife import InputError
from fastlife.data import Reader
from fastlife_export.small_files import decode_small

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (32, 32, 3), np.uint8)
GREY = COLOUR[..., 0]
PLANES = COLOUR.transpose(2, 0, 1)
# Red above blue, to be turned clockwise. pi-heif cannot write, so this was saved with pillow-heif.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAABxQABAAAAAAAAACYAAgAAAAAB6wABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADAaXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH/"
    "/wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNj"
    "b2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEFgQIDBIUA"
    "AAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAFJtZGF0AAAAIigBr1j5DpJf//Od3/+VHpD7EXUOG//r86M/bly3/GBdE/AAAAAGRXhpZgAATU0A"
    "KgAAAAgAAQESAAMAAAABAAYAAAAAAAA="
)


def deep(values, bits):
    return np.rint(values / 255 * (2**bits - 1)).astype(np.uint16)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def saved(values, kind, **options):
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind, **options)
    return file.getvalue()


def assert_reads_as(picture, expected, tolerance=0, **options):
    found = Reader(**options).read(picture).pixels[0].astype(int)
    assert np.abs(found - np.atleast_3d(expected)).max() <= tolerance


TIFFS = {
    "16 bits, big-endian, LZW": (deep(COLOUR, 16), {"byteorder": ">", "compression": "lzw"}, COLOUR),
    "float colour": (np.float32(COLOUR / 255), {"photometric": "rgb"}, COLOUR),
    "doubles, in tiles, BigTIFF": (GREY / 255, {"tile": (16, 16), "bigtiff": True}, GREY),
    "planes": (deep(PLANES, 16), {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
    "three bands": (COLOUR, {"photometric": "minisblack", "planarconfig": "contig"}, COLOUR),
    "ImageJ channels": (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}, COLOUR),
    "OME channels": (PLANES, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}, COLOUR),
    "white is zero, 8 bits": (255 - GREY, {"photometric": "miniswhite"}, GREY),
    "white is zero, 16 bits": (deep(255 - GREY, 16), {"photometric": "miniswhite"}, GREY),
    "signed": (deep(GREY, 15).astype(np.int16), {}, GREY),
    "32 bits": (GREY * np.uint32(0x01010101), {}, GREY),
    "a stated maximum": (deep(GREY, 12), {"extratags": [(281, "H", 1, 4095)]}, GREY),
    "a spare band": (np.dstack([COLOUR, GREY]), {"photometric": "rgb", "extrasamples": ["unspecified"]}, COLOUR),
    "transparent": (deep(np.dstack([GREY, 0 * GREY]), 16), {"extrasamples": ["unassalpha"]}, 255 + 0 * GREY),
    "on its side": (deep(np.rot90(GREY), 16), {"extratags": [(274, "H", 1, 6)]}, GREY),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_is_read_by_its_header(kind):
    values, options, expected = TIFFS[kind]
    assert_reads_as(tiff(values, **options), expected)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_packed_tiff(bits):
    every_bit = np.unpackbits(deep(GREY, bits).astype(">u2").view(np.uint8)).reshape(-1, 16)
    packed = np.packbits(every_bit[:, -bits:]).tobytes()
    file = io.BytesIO(tiff(np.frombuffer(packed, np.uint8).reshape(32, -1), metadata=None))
    with tifffile.TiffFile(file) as opened:
        opened.pages[0].tags["ImageWidth"].overwrite(32)
        opened.pages[0].tags["BitsPerSample"].overwrite(bits)
    assert_reads_as(file, GREY)


def test_a_preview_page_is_passed_over():
    assert_reads_as(saved(GREY, "TIFF", save_all=True, append_images=[Image.new("L", (8, 8))]), GREY)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (tiff(GREY.astype(np.int16) - 100), "negative values, down to -100"),
        (tiff(np.float32(GREY)), "values run from 0 to 255"),
        (tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}), "stack of 3 pages"),
        (tiff(np.zeros((100, 8, 8), np.uint8)), "stack of 100 pages"),
        (saved(GREY, "TIFF", save_all=True, append_images=[Image.new("L", (30, 40))]), "stack of 2 pages"),
        (tiff(np.zeros((9, 9, 6), np.uint8), photometric="minisblack", planarconfig="contig"), "6 bands"),
        (tiff(deep(COLOUR, 16))[:900], "cannot be read"),
        (saved(np.zeros((70_000, 1), np.uint8), "PNG"), "the limit is 65,535 a side"),
        (tiff(np.zeros((70_000, 1), np.uint16)), "the limit is 65,535 a side"),
        (HEIC[:-40], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_file_is_refused_in_one_line(picture, message):
    with pytest.raises(InputError, match=message) as caught:
        Reader().read(picture)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("values", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("store", [tiff, imagecodecs.png_encode, lambda values: [values]], ids=["tiff", "png", "array"])
def test_low_bits_need_their_depth(store, values, bits):
    picture = store(deep(values, bits))
    with pytest.raises(InputError, match=f"--bits {bits}"):
        Reader(skip_unreadable=True).read(picture)
    assert_reads_as(picture, values, bits=bits)
    with pytest.raises(InputError, match=f"does not fit --bits {bits - 1}"):
        Reader(bits=bits - 1).read(picture)


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_beside_low_bits(opaque):
    assert_reads_as(
        imagecodecs.png_encode(np.dstack([deep(COLOUR, 12), np.full_like(GREY, opaque, "u2")])), COLOUR, bits=12
    )


def test_dark_frames_among_bright_ones_are_no_fault():
    frames = [tiff(deep(GREY, 12))] * 600 + [tiff(deep(GREY, 16)), saved(GREY, "PNG")]
    assert Reader().read(frames).pixels.max((1, 2, 3)).tolist() == [16] * 600 + [255, 255]
    with pytest.raises(InputError, match="--bits"):
        next(Reader().batches(frames[:600]))


def test_heic_is_read_upright():
    (found,) = Reader().read(HEIC).pixels.astype(int)
    assert np.abs(found[:, :12] - [0, 0, 255]).max() < 20
    assert np.abs(found[:, 20:] - [255, 0, 0]).max() < 20


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = saved(COLOUR, kind, exif=exif)
    assert_reads_as(picture, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(picture)))))


@pytest.mark.parametrize("values", [GREY[:19, :27], COLOUR[:19, :27], COLOUR[:2, :3]], ids=["grey", "colour", "tiny"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("PNG", {"dpi": (72, 72)}), ("JPEG", {"progressive": True})]
    + [("JPEG", {"subsampling": subsampling}) for subsampling in range(3)],
)
def test_the_short_cut_for_small_files_gives_pillow_s_values(values, kind, options):
    picture = saved(values, kind, **options)
    assert np.array_equal(decode_small(picture), np.atleast_3d(Image.open(io.BytesIO(picture))))
    assert decode_small(picture[:-20]) is None


def test_metadata_never_stops_a_good_picture():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "a" * 3_000_000, zip=True)
    big_text = saved(COLOUR, "PNG", pnginfo=text)
    for picture in (
        big_text,
        big_text.replace(b"workflow", b"checksum"),
        saved(COLOUR, "PNG", icc_profile=bytes(3_000_000)),
        saved(COLOUR, "PNG", exif=b"Exif\0\0" + bytes(40)),
        saved(COLOUR, "WEBP", exif=bytes(40), lossless=True),
    ):
        assert_reads_as(picture, COLOUR)

    jpeg = saved(COLOUR, "JPEG")
    expected = np.asarray(Image.open(io.BytesIO(jpeg)))
    assert_reads_as(jpeg[:2] + b"\xff\xe0\0\x06JFIF" + jpeg[2:], expected)
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert_reads_as(saved(COLOUR, "JPEG", exif=mistyped), np.rot90(expected, -1))


def test_all_unreadable_files_are_named_or_skipped(tmp_path, caplog):
    bad = [0, 3, 550]
    for i in range(600):
        (tmp_path / f"{i:03}.png").write_bytes(b"<html>" if i in bad else saved(np.full((6, 6), i % 256, "u1"), "PNG"))
    with pytest.raises(InputError, match=r"3 files .*000.png .*003.png .*550.png .*--skip-unreadable"):
        Reader().read(tmp_path)
    found = Reader(skip_unreadable=True).read(tmp_path, list(range(600)))
    assert found.labels == [int(name[:3]) for name in found.names] == [i for i in range(600) if i not in bad]
    assert found.pixels[:, 0, 0, 0].tolist() == [label % 256 for label in found.labels]
    assert all(f"{i:03}.png" in caplog.text for i in bad)
    with pytest.raises(InputError, match=r"000\.png"):
        Reader(skip_unreadable=True).read(tmp_path / "000.png")


def test_a_skipped_picture_takes_its_partner_along(tmp_path):
    for folder, broken in ("a", 0), ("b", 2):
        (tmp_path / folder).mkdir()
        for i in range(4):
            (tmp_path / folder / f"{i}.png").write_bytes(b"" if i == broken else saved(GREY // (i + 1), "PNG"))
    found = Reader(skip_unreadable=True).read(tmp_path / "a", targets=tmp_path / "b")
    assert found.names == ["1.png", "3.png"]
    assert np.array_equal(found.pixels, found.targets)
