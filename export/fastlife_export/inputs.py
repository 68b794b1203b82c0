"""Whatever the runtime is given, as batches of pixels."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .batches import Batch, Format, as_images, read_array, read_pictures
from .depth import of_known_depth
from .errors import InputError, unreadable
from .folders import list_folder
from .layout import arrange
from .pictures import PATH, is_encoded


def folder_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The files that the runtime reads of a folder, in the order of its results."""
    listing = list_folder(Path(folder).expanduser())
    return [listing.path / name for name in arrange(listing, "test").classes]


def read_all(images: Any, form: Format) -> Iterator[Batch]:
    """`images` is a picture, a folder, several of those, or an array."""
    if is_encoded(images):
        images = [images]
    if hasattr(images, "__array__"):
        array = as_images(images)
        count = len(array)
        batches = read_array(array, form)
    elif isinstance(images, Iterable):
        pictures = [picture for item in images for picture in _expanded(item)]
        count = len(pictures)
        batches = _read(pictures, form)
    else:
        raise InputError(f"a {type(images).__name__} is not an image; give a path, bytes, a PIL image or an array")
    if not count:
        raise InputError("there are no images")
    return of_known_depth(batches, "the images")


def _expanded(item: Any) -> list[Any]:
    is_folder = isinstance(item, PATH) and Path(item).expanduser().is_dir()
    return folder_images(item) if is_folder else [item]


def _read(pictures: list[Any], form: Format) -> Iterator[Batch]:
    failures = []
    for start in range(0, len(pictures), form.batch):
        batch = read_pictures(pictures[start : start + form.batch], form)
        for row, reason in batch.failures.items():
            failures.append((_name(pictures[start + row], start + row), reason))
        if not failures:
            yield batch
    if failures:
        raise unreadable(failures)


def _name(picture: Any, position: int) -> str:
    return os.fspath(picture) if isinstance(picture, PATH) else f"image {position}"
