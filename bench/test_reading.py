"""Reading a folder, beside torchvision's ImageFolder in a DataLoader with a worker on every core."""

import io

import loky
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from fastlife.data import Reader, scenarios
from fastlife.speed.timing import Case

torchvision = pytest.importorskip("torchvision")
CLASSES = 10


def encoded(pixels, suffix):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, {"jpg": "JPEG", "png": "PNG"}[suffix], quality=90)
    return file.getvalue()


def photos():
    """Smooth shapes under sensor noise, which take about as many bytes as a phone's photo."""
    random = np.random.default_rng(0)
    for _ in range(4):
        shapes = Image.fromarray(random.integers(20, 236, (60, 80, 3), np.uint8)).resize((4000, 3000))
        yield encoded(np.asarray(shapes) + random.integers(0, 16, (3000, 4000, 1), np.uint8), "jpg")


def fill(folder, contents, count, suffix):
    for label in range(CLASSES):
        (folder / str(label)).mkdir()
    for number in range(count):
        (folder / str(number % CLASSES) / f"{number}.{suffix}").write_bytes(contents[number % len(contents)])


def reading(name, folder, batch):
    """Both sides list the folder, and give uint8 images of 32 x 32 with their labels."""
    transforms = torchvision.transforms
    shrink = transforms.Compose([transforms.Resize((32, 32)), transforms.PILToTensor()])

    def stock():
        loader = DataLoader(torchvision.datasets.ImageFolder(folder, shrink), batch, num_workers=loky.cpu_count())
        return torch.cat([images for images, _ in loader])

    def ours():
        return Reader().read(folder, True).pixels

    assert np.abs(ours() - stock().permute(0, 2, 3, 1).numpy().astype(np.int16)).mean() < 1
    return Case(name, torch.device("cpu"), ours, {"ImageFolder": stock})


def test_photos(compare, tmp_path):
    fill(tmp_path, list(photos()), 64, "jpg")
    compare(reading("reading 64 JPEGs of 12 megapixels", tmp_path, batch=4))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_small_files(compare, tmp_path, suffix):
    fill(tmp_path, [encoded(pixels, suffix) for pixels in scenarios.embedded("test").pixels], 100_000, suffix)
    compare(reading(f"reading 100,000 {suffix} files of 32 x 32", tmp_path, batch=256))
