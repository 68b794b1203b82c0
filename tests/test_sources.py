import gzip
import itertools
import struct
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from fastlife import InputError
from fastlife.data import Reader, arrays, images, scenarios
from fastlife_export.preprocess import fit
from helpers import read_image

READ = Reader().read
RANDOM = np.random.default_rng(0)
COLOUR, GREY = RANDOM.integers(0, 256, (7, 20, 27, 3), np.uint8), RANDOM.integers(0, 256, (7, 20, 27), np.uint8)
LABELS = [3, 1, 4, 1, 5, 9, 2]


def write_idx(path, array):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wb") as file:
        file.write(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())


@settings(max_examples=30)
@given(st.integers(5, 90), st.integers(5, 90), st.sampled_from([1, 3]), st.sampled_from([1, 3]))
def test_a_batch_is_resized_as_each_image_alone_across_then_down(height, width, depth, channels):
    batch = np.random.default_rng(height).integers(0, 256, (3, height, width, depth), np.uint8)
    each = [Image.fromarray(x[..., 0] if depth == 1 else x).convert("L" if channels == 1 else "RGB") for x in batch]
    across = [image.resize((32, height), Image.Resampling.BILINEAR) for image in each]
    expected = np.stack([np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR)) for image in across])
    assert np.array_equal(fit(batch, 32, channels), expected.reshape(3, 32, 32, channels))


def test_every_layout_and_container_gives_the_same_pixels(tmp_path):
    nchw = COLOUR.transpose(0, 3, 1, 2)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(COLOUR))
    np.savez_compressed(tmp_path / "x.npz", x=nchw.astype(">f4") / 255)
    for i, image in enumerate(COLOUR):
        (tmp_path / "folder").mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / "folder" / f"{i}.{['png', 'BMP', 'Tiff'][i % 3]}")
    dataset = TensorDataset(torch.tensor(nchw), torch.tensor(LABELS))
    opaque = np.concatenate([COLOUR, np.full_like(COLOUR[..., :1], 255)], 3)
    for source in (
        nchw,
        COLOUR / 255,
        torch.tensor(nchw) / 255,
        opaque,
        tmp_path / "fortran.npy",
        str(tmp_path / "x.npz"),
        tmp_path / "folder",
        sorted((tmp_path / "folder").iterdir()),
        dataset,
        DataLoader(dataset, 3),
        iter([COLOUR[:2], nchw[2:]]),
        list(COLOUR),
        [Image.fromarray(x) for x in COLOUR],
    ):
        assert np.array_equal(READ(source).pixels, READ(COLOUR).pixels)
    for source in GREY[..., None], GREY[:, None], GREY[..., None].repeat(3, 3):
        assert np.array_equal(READ(source).pixels, READ(GREY).pixels)
    assert READ(dataset, True).labels == READ(DataLoader(dataset, 3), True).labels == LABELS


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_splits(tmp_path, suffix):
    for name, rows in ("train", slice(5)), ("t10k", slice(5, None)):
        write_idx(tmp_path / f"{name}-images-idx3-ubyte{suffix}", GREY[rows])
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte{suffix}", np.uint8(LABELS[rows]))
    np.savez(
        tmp_path / "set.npz",
        x_train=GREY[:5],
        y_train=np.array(LABELS[:5])[:, None],
        x_test=GREY[5:],
        y_test=LABELS[5:],
    )
    for source, (split, rows) in itertools.product(
        [tmp_path, tmp_path / "set.npz"], [("train", slice(5)), ("test", slice(5, None))]
    ):
        found = READ(source, True, split)
        assert found.labels == LABELS[rows]
        assert np.array_equal(found.pixels, READ(GREY[rows]).pixels)


def test_a_folder_as_people_keep_it(tmp_path):
    classes = [unicodedata.normalize("NFD", "café"), "猫", "007"]
    for name, (folder, file) in zip(
        classes * 2, itertools.product(["", "2024/may"], ["A.JPG", "b.jpeg", "ü.PnG"]), strict=True
    ):
        (tmp_path / name / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(COLOUR[0]).resize((9 + len(file), 40)).save(tmp_path / name / folder / file)
    for stray in (".DS_Store", "猫/._x.jpg", "猫/Thumbs.db", "notes.txt", "__MACOSX/a.png", ".thumbnails/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_bytes(b"not an image")
    (tmp_path / "猫" / "loop").symlink_to(tmp_path)
    assert READ(tmp_path, True).labels == ["007", "007", "café", "café", "猫", "猫"]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"<html>"])
@pytest.mark.parametrize("name", ["bad.png", "bad.jpg", "bad.webp"])
def test_a_damaged_image_is_named(tmp_path, name, damage):
    for file in ("good.png", name):
        Image.fromarray(COLOUR[0]).save(tmp_path / file)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=name):
        READ(tmp_path)


def test_modes(tmp_path):
    def read(image, name="a.png", **options):
        image.save(tmp_path / name, **options)
        return read_image(tmp_path / name, 32, 3).astype(int)

    ramp = np.arange(1024).reshape(32, 32) // 4
    for name in ("a.png", "a.tiff", "a.pgm"):
        assert np.array_equal(read(Image.fromarray((ramp * 257).astype(np.uint16)), name)[..., 0], ramp)
    assert np.array_equal(read(Image.fromarray(np.float32(ramp / 255)), "a.tiff")[..., 1], ramp)
    assert (read(Image.new("RGBA", (9, 9), (0, 100, 255, 128))) == [127, 177, 255]).all()
    assert (read(Image.new("LA", (9, 9), (0, 0))) == 255).all()
    assert (read(Image.new("P", (9, 9), 0), transparency=0) == 255).all()
    assert np.abs(read(Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "a.jpg") - [255, 0, 0]).max() <= 2
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(read(Image.fromarray(np.uint8(ramp)), exif=exif)[..., 0], np.rot90(ramp, -1))


def test_every_format_sample(data):
    root = data / "formats"
    found = READ(root)
    assert len(found) == sum(path.suffix not in ("", ".README") for path in root.rglob("*.*"))
    pixels = {name.split("/")[-1]: image.astype(int) for name, image in zip(found.names, found.pixels, strict=True)}
    alike = [[f"Portrait_{i}.jpg" for i in range(1, 9)], ["video-001.cmyk.png", "video-001.cmyk.jpeg"]]
    alike.append(
        [
            "video-001.png",
            *(
                f"video-001{end}"
                for end in ("-16bit.tiff", "-paletted.tiff", ".bmp", ".gif", ".jpeg", ".progressive.jpeg", ".tiff")
            ),
        ]
    )
    alike += [[name, name.replace("basn", "basi")] for name in pixels if name.startswith("basn")]
    alike += [
        ["tbrn2c08.png", "tbbn2c16.png", "tbgn2c16.png", "tbbn3p08.png", "tp1n3p08.png"],
        ["tbwn0g16.png", "tbbn0g04.png"],
    ]
    for first, *others in alike:
        for other in others:
            assert np.abs(pixels[first] - pixels[other]).mean() < 6, other
    assert (
        np.abs(
            pixels["video-001-gray-16bit.tiff"][..., 0] - read_image(root / "misc/video-001.png", 32, 1)[..., 0]
        ).mean()
        < 8
    )
    assert all((pixels[name][0, 0] == 255).all() for name in pixels if name.startswith("tb"))


@pytest.mark.parametrize(
    ("source", "labels", "message"),
    [
        (np.zeros((5, 3, 9, 3), np.uint8), None, "NCHW or NHWC"),
        (COLOUR[0, 0], None, "not a batch"),
        (np.zeros((5, 784), np.uint8), None, "not a batch"),
        (np.full((5, 8, 8), np.nan), None, "NaN"),
        (GREY.astype(float), None, r"scale floats to \[0, 1\]"),
        (GREY / 127.5 - 1, None, r"scale floats to \[0, 1\]"),
        (GREY.astype(np.int64), None, "int64"),
        (GREY[:0], None, "no images"),
        ([], None, "no images"),
        (GREY, LABELS[1:], "7 images and 6 labels"),
        (GREY, [*LABELS, 1], "7 images and 8 labels"),
        (itertools.repeat(GREY), LABELS, "more images than"),
        (GREY, np.eye(7), "one-hot"),
        (GREY, [0.5] * 7, "whole number"),
        (GREY, True, "has no labels"),
        ("no such thing", None, "does not exist"),
        (np.broadcast_to(np.uint8(0), (1, 20_000, 20_000)), None, "the limit is"),
        (7, None, "not a source"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_clear_line(source, labels, message):
    with pytest.raises(InputError, match=message) as caught:
        READ(source, labels)
    assert "\n" not in str(caught.value)


def test_bad_files(tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]), allow_pickle=True)
    np.savez(tmp_path / "keys.npz", pictures=GREY, sketches=GREY)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "keys.npz").read_bytes()[:99])
    (tmp_path / "huge-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**31, 999, 999))
    (tmp_path / "short-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2, 9, 9))
    (tmp_path / "huge.ppm").write_bytes(b"P6 50000 50000 255 ")
    np.savez(tmp_path / "large.npz", x=GREY)
    monkeypatch.setattr(arrays, "MAX_ARRAY_BYTES", 1000)
    for name, message in {
        "objects.npy": "Python objects",
        "keys.npz": "holds pictures",
        "cut.npz": "damaged",
        "large.npz": "save it as .npy",
        "huge-idx3-ubyte": "unpacks to over",
        "short-idx3-ubyte": "not a whole idx",
        "huge.ppm": "too large",
    }.items():
        with pytest.raises(InputError, match=message):
            READ(tmp_path / name)


def test_a_large_source_goes_to_disk(monkeypatch):
    expected = READ(COLOUR).pixels
    monkeypatch.setattr(images, "MEMORY_BYTES", 7000)
    found = READ(iter(COLOUR[:, None])).pixels
    assert isinstance(found, np.memmap)
    assert np.array_equal(found, expected)


def test_pairs_match_by_name(tmp_path):
    for folder, suffix in ("a", "png"), ("b", "bmp"):
        (tmp_path / folder).mkdir()
        for name, image in zip(["x", "x.c", "y"], COLOUR, strict=False):
            Image.fromarray(image).save(tmp_path / folder / f"{name}.{suffix}")
    paired = READ(tmp_path / "a", targets=tmp_path / "b")
    assert np.array_equal(paired.pixels, paired.targets)
    (tmp_path / "b" / "y.bmp").unlink()
    with pytest.raises(InputError, match="y is in only one"):
        READ(tmp_path / "a", targets=tmp_path / "b")


def test_scenarios():
    sample = READ(COLOUR, LABELS)
    assert [sorted(task.labels) for task in scenarios.split(sample)] == [[1, 1, 2], [3, 4], [5, 9]]
    assert np.array_equal(scenarios.inverted(sample).pixels + sample.pixels, np.full_like(sample.pixels, 255))
    assert np.array_equal(scenarios.mirrored(sample).pixels, np.flip(sample.pixels, 2))
    assert np.array_equal(scenarios.rotated(sample, 90).pixels, np.rot90(sample.pixels, axes=(1, 2)))
    shuffled = scenarios.permuted(sample, 1).pixels
    assert not np.array_equal(shuffled, sample.pixels)
    assert np.array_equal(*(np.sort(x.reshape(7, -1, 3), 1) for x in (shuffled, sample.pixels)))
    assert (len(scenarios.embedded()), len(scenarios.embedded("test"))) == (5000, 1000)


def test_an_npz_larger_than_memory_is_not_called_damaged(tmp_path, monkeypatch):
    np.savez(tmp_path / "x.npz", x=GREY)
    monkeypatch.setattr(np.lib.format, "read_array", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match="does not fit in memory"):
        READ(tmp_path / "x.npz")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return pytest.importorskip("torchvision").datasets


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_cut_short_download_is_named(tmp_path, datasets, length):
    raw = tmp_path / "fastlife" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in "train", "t10k":
        write_idx(raw / f"{split}-images-idx3-ubyte", GREY)
        write_idx(raw / f"{split}-labels-idx1-ubyte", np.uint8(LABELS))
    assert READ("mnist", True).labels == LABELS
    images = raw / "train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:length])
    with pytest.raises(InputError, match=f"copy of mnist in {tmp_path}.* is damaged; delete it"):
        READ("mnist")


@pytest.mark.parametrize(
    ("failure", "message"),
    [(ModuleNotFoundError(name="scipy.io"), "pip install scipy$"), (URLError("no route"), "check the network")],
)
def test_a_failed_download_names_its_cause(datasets, monkeypatch, failure, message):
    monkeypatch.setattr(datasets, "SVHN", Mock(side_effect=failure))
    with pytest.raises(InputError, match=message):
        READ("svhn")


def test_downloads_of_one_set_take_turns(datasets, monkeypatch):
    together = threading.Barrier(2, timeout=0.3)

    def fetch(*arguments, **options):
        with pytest.raises(threading.BrokenBarrierError):
            together.wait()
        return GREY

    monkeypatch.setattr(datasets, "MNIST", fetch)
    with ThreadPoolExecutor(2) as pool:
        assert [len(found) for found in pool.map(READ, ["mnist"] * 2)] == [7, 7]
