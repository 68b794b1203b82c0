"""Sequences of tasks made from one set of images, as the literature builds them."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

import numpy as np
from PIL import Image

from fastlife.data.images import Images
from fastlife.data.sources import Reader
from fastlife.errors import InputError
from fastlife.types import Array, Label


def embedded(split: str = "train", size: int = 32, channels: int = 3) -> Images:
    """The Fashion-MNIST sample in the package: 5,000 training and 1,000 test images, with labels."""
    with resources.as_file(resources.files("fastlife.data") / "fashion-sample.npz") as path:
        return replace(Reader(size, channels).read(path, True, split), name="fashion")


def only(images: Images, labels: Sequence[Label]) -> Images:
    """The images of some classes."""
    wanted = {str(label) for label in labels}
    rows = np.flatnonzero([str(label) in wanted for label in images.labels or []])
    if not len(rows):
        raise InputError(f"{images.name} has no image labelled {', '.join(sorted(wanted))}; read it with its labels")
    return replace(images[rows], name=f"{images.name} {', '.join(map(str, labels))}")


def split(images: Images, classes: int = 2) -> list[Images]:
    """Tasks of `classes` classes each, in the order of the labels."""
    labels = sorted({label for label in images.labels or [] if label is not None}, key=lambda v: (type(v) is str, v))
    return [only(images, labels[start : start + classes]) for start in range(0, max(1, len(labels)), classes)]


def _redrawn(images: Images, pixels: Array, name: str) -> Images:
    """The views and features were of the old pixels."""
    return replace(images, pixels=pixels, name=name, views=None, features=None)


def inverted(images: Images) -> Images:
    return _redrawn(images, 255 - images.pixels, f"inverted {images.name}")


def mirrored(images: Images) -> Images:
    return _redrawn(images, images.pixels[:, :, ::-1].copy(), f"mirrored {images.name}")


def rotated(images: Images, degrees: float) -> Images:
    """Counter-clockwise, with black corners."""
    planes = images.pixels.transpose(0, 3, 1, 2)
    turned = [
        Image.fromarray(p).rotate(degrees, Image.Resampling.BILINEAR) for p in planes.reshape(-1, *planes.shape[2:])
    ]
    pixels = np.stack([np.asarray(plane) for plane in turned]).reshape(planes.shape).transpose(0, 2, 3, 1).copy()
    return _redrawn(images, pixels, f"{images.name} at {degrees:g} degrees")


def permuted(images: Images, seed: int) -> Images:
    """The pixels shuffled, in one way for each seed."""
    n, height, width, channels = images.pixels.shape
    order = np.random.default_rng(seed).permutation(height * width)
    pixels = images.pixels.reshape(n, -1, channels).take(order, axis=1).reshape(images.pixels.shape)
    return _redrawn(images, pixels, f"{images.name} permutation {seed}")
