"""Every form of a picture gives the same pixels, in the learner and in the runtime."""

import io
import json
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from fastlife import InputError
from fastlife.data import Images, Reader, parallel, scenarios
from fastlife.data.images import join
from fastlife_export import Runtime, errors
from fastlife_export.inputs import folder_images
from helpers import read_image

COLOUR = np.random.default_rng(0).integers(0, 256, (4, 20, 27, 3), np.uint8)


def mirror(folder, **preprocessing):
    """A runtime whose student gives back its input."""
    sides = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", "c", "h", "w"]) for name in ("image", "seen")]
    graph = helper.make_graph([helper.make_node("Identity", ["image"], ["seen"])], "mirror", sides[:1], sides[1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"preprocessing": json.dumps(preprocessing), "labels": "[]"})
    onnx.save(model, folder / "student.onnx")
    runtime = Runtime(folder, threads=1)
    return lambda images: np.rint(255 * runtime.run(images)["seen"]).transpose(0, 2, 3, 1)


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


KINDS = ["RGB.jpg", "L.jpg", "RGB.webp", "P.gif", "RGB.bmp"]
KINDS += [f"{mode}.{suffix}" for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") for suffix in ("png", "tif")]


@settings(max_examples=60)
@given(
    kind=st.sampled_from(KINDS),
    height=st.integers(5, 150),
    width=st.integers(5, 150),
    orientation=st.sampled_from([1, 3, 6]),
    channels=st.sampled_from([1, 3]),
    seed=st.integers(0, 99),
)
def test_every_form_gives_the_same_pixels(tmp_path_factory, kind, height, width, orientation, channels, seed):
    folder = tmp_path_factory.mktemp("picture")
    mode, suffix = kind.split(".")
    noise = np.random.default_rng(seed).integers(0, 65536, (height, width, 4), np.uint16)
    image = Image.fromarray(noise[..., 0]) if mode == "I;16" else Image.fromarray(np.uint8(noise >> 8)).convert(mode)
    path = folder / f"a.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    data = path.read_bytes()

    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    array = np.array(loaded if mode in ("L", "RGB", "I;16") else loaded.convert("RGBA"))
    array = np.rot90(array, {1: 0, 3: 2, 6: -1}[loaded.getexif().get(0x0112, 1)]).copy()
    chw = torch.tensor(np.atleast_3d(array)).permute(2, 0, 1)
    encoded = [path, str(path), data, bytearray(data), io.BytesIO(data), Image.open(io.BytesIO(data)), loaded]
    encoded += [{"image": loaded, "label": 0}, {"image": {"bytes": data, "path": "x"}}, {"bytes": None, "path": path}]
    forms = [*encoded, array, chw] + ([] if mode == "I;16" else [chw / 255])

    expected = read_image(path, 32, channels)
    runtime = mirror(folder, size=32, channels=channels)
    for read in runtime, lambda source: Reader(32, channels).read(source).pixels:
        assert np.array_equal(read(forms), [expected] * len(forms))
        for source in [folder, *encoded, *([form] for form in forms)]:
            assert np.array_equal(read(source), [expected])


def test_an_opened_photo_shrinks_as_its_path_does_and_an_edited_one_is_kept(tmp_path):
    Image.fromarray(COLOUR[0]).resize((1100, 600)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.array_equal(read_image(image, 32, 3), read_image(tmp_path / "a.jpg", 32, 3))
        image.paste("white", (0, 0, *image.size))
        assert read_image(image, 32, 3).min() == 255


def test_items_with_labels():
    chw = list(torch.tensor(COLOUR).permute(0, 3, 1, 2))
    rows = [{"image": image, "label": label} for label, image in enumerate(chw)]
    pictures = [Image.fromarray(image) for image in COLOUR]
    for source in (
        rows,
        iter(rows),
        Rows(rows),
        DataLoader(Rows(rows), 3),
        {"train": rows, "test": []},
        {"image": pictures, "label": [0, 1, 2, 3]},
        zip(pictures, range(4), strict=True),
    ):
        found = Reader().read(source, True)
        assert found.labels == [0, 1, 2, 3]
        assert np.array_equal(found.pixels, Reader().read(COLOUR).pixels)
    with pytest.raises(InputError, match="holds photo, but no picture"):
        Reader().read([{"photo": pictures[0]}])


def test_batches_of_grey_images_are_not_taken_for_colour():
    grey = np.concatenate([COLOUR[..., 0], COLOUR[..., 1]])
    for source in [grey[:5], grey[5:]], iter([grey[:4], grey[4:]]), DataLoader(Rows(grey), 3):
        assert np.array_equal(Reader().read(source).pixels, Reader().read(grey).pixels)
    assert np.array_equal(Reader().read(COLOUR[0]).pixels, Reader().read(COLOUR[:1]).pixels)


def test_the_runtime_reads_folders_and_keeps_the_depth(tmp_path):
    for name in "train/a.png", "test/b.png":
        (tmp_path / name).parent.mkdir()
        Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / name)
    assert folder_images(tmp_path) == [tmp_path / "test/b.png"]
    assert np.array_equal(mirror(tmp_path, size=32, channels=1, bits=12)(tmp_path), np.full((1, 32, 32, 1), 255))
    runtime = mirror(tmp_path, size=32, channels=1)
    for source, message in (tmp_path, "--bits 12"), (["a.png", b""], r"a\.png .*image 1"), ([], "no images"):
        with pytest.raises(errors.InputError, match=message):
            runtime(source)


def test_views_come_from_the_photo_itself(tmp_path):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))
    photo.save(tmp_path / "a.jpg")
    expected = np.asarray(Image.open(tmp_path / "a.jpg").resize((224, 224), Image.Resampling.BICUBIC))
    reader = Reader(32, 1, view=224)
    batches = list(reader.batches([tmp_path / "a.jpg"] * 70))
    assert [batch.views.shape for batch in batches] == [(64, 224, 224, 3), (6, 224, 224, 3)]
    assert np.array_equal(batches[1].views[5], expected)
    assert np.array_equal(batches[1].pixels[:1], Reader(32, 1).read(tmp_path).pixels)
    assert np.array_equal(next(reader.batches(batches[1][2:4])).views, [expected] * 2)
    assert next(Reader(view=48).batches(batches[1])).views.shape == (6, 48, 48, 3)
    assert next(reader.batches(COLOUR / 255)).views.dtype == np.uint8
    assert join(batches).views is None


def test_features_travel_with_their_images():
    images = Images(np.zeros((600, 32, 32, 3), np.uint8), features=np.arange(1200.0).reshape(600, 2))
    assert np.array_equal(Reader().read(images).features, images.features)
    assert np.array_equal(join([images[:2], images[np.array([5])]]).features, images.features[[0, 1, 5]])
    assert join([images, Images(images.pixels)]).features is None
    assert scenarios.inverted(images).features is None


def test_the_next_batch_is_decoded_while_the_caller_works(monkeypatch):
    jobs = threading.Semaphore(0)
    read_pictures = parallel.read_pictures

    def counted(*arguments):
        jobs.release()
        return read_pictures(*arguments)

    monkeypatch.setattr(parallel, "read_pictures", counted)
    batches = Reader(view=16).batches([Image.fromarray(COLOUR[0])] * 200)
    first = next(batches)
    assert all(jobs.acquire(timeout=20) for _ in range(2 * len(first) // parallel.THREAD_JOB))


def test_processes_read_what_threads_do(tmp_path, monkeypatch):
    for i in range(40):
        Image.fromarray(COLOUR[i % 4] // (i + 1)).save(tmp_path / f"{i}.png")
    (tmp_path / "7.png").write_bytes(b"")
    reader = Reader(skip_unreadable=True)
    expected = reader.read(tmp_path)
    monkeypatch.setattr(parallel, "MANY_FILES", 10)
    monkeypatch.setattr(parallel, "PROCESS_JOB", 6)
    monkeypatch.setattr(parallel.loky, "cpu_count", lambda: 2)
    monkeypatch.delattr(parallel, "ThreadPoolExecutor")
    found = reader.read(tmp_path)
    assert found.names == expected.names
    assert np.array_equal(found.pixels, expected.pixels)


def test_workers_end_with_a_killed_parent(tmp_path):
    """They share its standard output, which closes only when the last of them has ended."""
    Image.fromarray(COLOUR[0]).save(tmp_path / "a.png")
    script = (
        "import os, sys, loky; from fastlife.data import Reader; loky.cpu_count = lambda: 2; "
        "batches = Reader().batches(sys.argv[1:] * 9000); print(len(next(batches)), flush=True); os._exit(9)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip()) == (9, b"512")
