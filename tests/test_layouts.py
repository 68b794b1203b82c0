"""Folders, archives and array files as people keep them."""

import gzip
import io
import json
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from fastlife import InputError
from fastlife.data import Reader, archives

READ = Reader().read
GREY = np.random.default_rng(0).integers(0, 256, (9, 32, 32), np.uint8)


def png(number=0):
    file = io.BytesIO()
    Image.fromarray(GREY[number % 9]).save(file, "PNG")
    return file.getvalue()


def build(root, names):
    """A picture for each of the names, which are separated by commas and lack their `.png`."""
    for number, name in enumerate(names.split(", ")):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.png").write_bytes(png(number))
    return root


def found(source, split="train"):
    """Each picture as its class and its name."""
    (batch,) = Reader().batches(source, True, split, optional=True)
    labels = batch.labels or ["-"] * len(batch)
    return " ".join(f"{label}:{name.split('/')[-1][:-4]}" for label, name in zip(labels, batch.names, strict=True))


LAYOUTS = [  # the files, what is learnt, and what is tested
    ("train/cat/a, train/dog/b, valid/cat/c, test/dog/d", "cat:a dog:b", "dog:d"),
    ("TRAIN/cat/a, Validation/cat/b, cover", "cat:a", "cat:b"),
    ("Training Set/cat/a, test_set/cat/b, unlabelled/c", "cat:a", "cat:b"),
    ("seg_train/seg_train/sea/a, seg_test/seg_test/sea/b", "sea:a", "sea:b"),
    ("train2017/a, val2017/b", "-:a", "-:b"),
    ("pets/v2/cat/a, pets/v2/dog/b", "cat:a dog:b", "cat:a dog:b"),
    ("pets/train/cat/a, pets/test/cat/b", "cat:a", "cat:b"),
    ("pets/train/cat/a, pets/train/dog/b", "cat:a dog:b", "cat:a dog:b"),
    ("set/glass/a", "glass:a", "glass:a"),
    ("glass/a, glass/old/b", "glass:a glass:b", "glass:a glass:b"),
    ("cat/train/a, cat/test/b, dog/train/c, dog/test/d", "cat:a dog:c", "cat:b dog:d"),
    ("train/good/a, test/good/b, test/dent/c, ground_truth/dent/c_mask", "good:a", "dent:c good:b"),
    ("images/a, masks/a", "-:a", "-:a"),
    ("train/images/a, train/masks/a, val/images/b, val/masks/b", "-:a", "-:b"),
    ("train_images/a, train_masks/a, test_images/b", "-:a", "-:b"),
    ("benign/a, benign/a_mask, benign/a_mask_1, face/no_mask", "benign:a face:no_mask", "benign:a face:no_mask"),
    ("cat/a, $RECYCLE.BIN/b, #recycle/cat/c, @Recycle/d, cat/@eaDir/e, .Trash/f", "cat:a", "cat:a"),
    ("car/a, test_tube/b, train/c", "car:a test_tube:b train:c", "car:a test_tube:b train:c"),
    ("mask/a, no_mask/a", "mask:a no_mask:a", "mask:a no_mask:a"),
    ("invalid/a, valid/b", "invalid:a valid:b", "invalid:a valid:b"),
]


@pytest.mark.parametrize("container", [None, "zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize(("names", "learnt", "tested"), LAYOUTS)
def test_layouts(tmp_path, names, learnt, tested, container):
    folder = build(tmp_path / "set", names)
    source = shutil.make_archive(folder, container, folder) if container else folder
    assert found(source) == learnt
    assert found(source, "test") == tested
    assert np.array_equal(READ(source).pixels, READ(folder).pixels)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("test/cat/a, val/cat/b", "no training folder.*name it, such as .*test"),
        ("pets/test/cat/a", "no training folder"),
        ("trainA/a, trainB/b, testA/c, testB/d", "name one, such as .*trainA"),
        ("cat/a, dog/b, test/cat/c", "looks like a split"),
        ("art/train/cat/a, art/test/cat/b, photo/train/cat/c, photo/test/cat/d", "several data sets.*such as .*art"),
        (".hidden/a", r"passed over: \.hidden"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        READ(build(tmp_path, names), True)


def test_a_doubtful_class_is_named(tmp_path, caplog):
    assert found(build(tmp_path, "control/a, test/b")) == "control:a test:b"
    assert "test is read with the rest" in caplog.text


def test_runs_and_links(tmp_path, caplog):
    source = build(tmp_path / "set", "cat/a, run/sample, damaged/sample, race/b")
    build(tmp_path, "elsewhere/c, neighbour/d")
    (source / "run/run.json").write_text(json.dumps({"format": 3, "current": None}))
    (source / "damaged/run.json").write_text("{")
    (source / "damaged/state-0.safetensors").touch()
    (source / "race/run.json").write_text(json.dumps({"laps": 3}))
    for name, target in {"up": "..", "alias": "cat", "gone": "nowhere", "dog": "../elsewhere", "loop": "loop"}.items():
        (source / name).symlink_to(target)
    assert found(source) == "cat:a dog:c race:b"
    assert all(f"set/{name}" in caplog.text for name in ("up", "alias", "gone", "loop"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("labels.csv", "--label-file"),
        ("a.parquet", "datasets library"),
        ("a.mp4", "frames"),
        ("batch.bin", "a source is an image, a folder"),
        ("a.zip", "damaged"),
        ("a.tar.gz", "damaged"),
    ],
)
def test_other_files_are_told_what_is_supported(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"something else")
    with pytest.raises(InputError, match=message):
        READ(tmp_path / name)
    with pytest.raises(InputError, match=f"passed over: {name}"):
        READ(tmp_path)


def test_zips_from_windows_and_macos(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in "pets\\dog\\a.png", "pets/cafe##/b.png", "__MACOSX/pets/._a.png", "pets/dog/damaged.png":
            archive.writestr(name, png(1 if "damaged" in name else 0))
    data = (tmp_path / "a.zip").read_bytes().replace(b"cafe##", "cafe\u0301".encode())
    (tmp_path / "a.zip").write_bytes(data.replace(png(1), bytes(len(png(1)))))
    with pytest.raises(InputError, match=r"damaged\.png \(Bad CRC"):
        READ(tmp_path / "a.zip")
    assert Reader(skip_unreadable=True).read(tmp_path / "a.zip", True).labels == ["café", "dog"]


def test_a_compressed_tar_is_read_in_one_pass(tmp_path, monkeypatch):
    folder = build(tmp_path / "set", ", ".join(f"cat/{i}" for i in range(30)))
    (folder / "cat/hard.png").hardlink_to(folder / "cat/3.png")
    (folder / "cat/soft.png").symlink_to("4.png")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        for file in sorted((folder / "cat").iterdir(), reverse=True):
            archive.add(file, f"./cat/{file.name}")
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: pytest.fail("went back to the start"))
    assert np.array_equal(READ(tmp_path / "a.tgz").pixels, READ(folder).pixels)


@pytest.mark.parametrize(("kind", "length"), [("tar", 3584), ("tar", 4000), ("tar", 9000), ("gztar", 2000)])
def test_a_cut_short_tar_is_refused(tmp_path, kind, length):
    folder = build(tmp_path / "set", "a, b, c, d, e")
    with open(shutil.make_archive(folder, kind, folder), "r+b") as file:
        file.truncate(length)
    with pytest.raises(InputError, match="cut short"):
        READ(file.name)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_limits_of_archives(tmp_path, monkeypatch, kind):
    folder = build(tmp_path / "set", "a, b, c")
    (folder / "zeros.png").write_bytes(bytes(5_000_000))
    source = shutil.make_archive(folder, kind, folder)
    monkeypatch.setattr(archives, "FREE_BYTES", 10_000)
    with pytest.raises(InputError, match="over 200 times its size"):
        READ(source)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    with pytest.raises(InputError, match="over 2 files"):
        READ(source)


def test_a_huge_tar_header_is_not_read(tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a" * 2_000_000))
    with pytest.raises(InputError, match="damaged"):
        READ(tmp_path / "a.tgz")


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "images labels",
        "data target",
        "arr_0 arr_1",
    ],
)
def test_npz_keys(tmp_path, keys):
    stored = dict(zip(keys.split(), [GREY[:3], [[0], [1], [2]], GREY[3:5], [3, 4]], strict=False))
    np.savez(tmp_path / "a.npz", **stored)
    assert READ(tmp_path / "a.npz", True).labels == [0, 1, 2]
    tested = READ(tmp_path / "a.npz", True, "test")
    assert tested.labels == ([3, 4] if len(stored) == 4 else [0, 1, 2])
    assert np.array_equal(tested.pixels[..., 0], GREY[tested.labels])


def test_stored_test_images_are_not_learnt(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=GREY)
    (tmp_path / "t10k-images-idx3-ubyte").touch()
    for source, message in (tmp_path / "a.npz", "holds x_test"), (tmp_path, "only test images"):
        with pytest.raises(InputError, match=message):
            READ(source)


def test_idx_files_further_down_with_int32_labels(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    labels = list(range(1000, 1009))
    (raw / "train-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *GREY.shape) + GREY.tobytes())
    (raw / "train-labels-idx1-ubyte").write_bytes(struct.pack(">HBBI9i", 0, 12, 1, 9, *labels))
    assert READ(tmp_path, True).labels == labels
