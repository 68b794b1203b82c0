"""Reading any kind of source as batches of images at the run's size."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastlife.data import files
from fastlife.data.images import Images, Label, join
from fastlife.errors import InputError
from fastlife_export.preprocess import Array, as_nhwc, fit, read_image

Source = Any  # a path, a name, an array, a tensor, a Dataset, `Images`, or an iterable of batches
BATCH = 512
MAX_PIXELS = 2 * 89_478_485  # Pillow's limit for a file


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, Images) else "images"


def is_stream(source: Source) -> bool:
    """Whether the source may be endless."""
    source = source.dataset if isinstance(source, DataLoader) else source
    return isinstance(source, Iterable) and not isinstance(source, Sized)


@dataclass(frozen=True)
class Reader:
    size: int = 32
    channels: int = 3

    def read(
        self, source: Source, labels: Any = None, split: str = "train", targets: Source = None, name: str | None = None
    ) -> Images:
        """The whole source, decoded once. `labels` is a sequence, or True for the source's own."""
        images = join(self.batches(source, labels, split), name or name_of(source))
        return images if targets is None else replace(images, targets=_paired(images, self.read(targets, None, split)))

    def batches(
        self, source: Source, labels: Any = None, split: str = "train", optional: bool = False
    ) -> Iterator[Images]:
        """The source bit by bit. With `optional`, a source that has no labels of its own is accepted."""
        name, count = name_of(source), 0
        given = None if labels is None or isinstance(labels, bool) else _labels(labels)
        for batch in self._parts(source, split, labels is True):
            own = batch.labels if labels is True else None if given is None else given[count : count + len(batch)]
            if labels is True and own is None and not optional:
                raise InputError(f"{name} has no labels; put the images in one sub-folder a class, or store y beside x")
            count += len(batch)
            if given is None or count <= len(given):
                yield replace(batch, labels=own, name=name)
            elif is_stream(source):
                raise InputError(f"{name} has more images than the {len(given)} labels; give one label an image")
        if not count:
            raise InputError(f"{name} holds no images")
        if given is not None:
            _require_count(count, len(given))

    def _parts(self, source: Source, split: str, labelled: bool) -> Iterator[Images]:
        if isinstance(source, str | os.PathLike):
            yield from self._path(Path(source).expanduser(), split, labelled)
        elif isinstance(source, Images):
            yield from self._array(source.pixels, source.labels if labelled else None, source.names)
        elif isinstance(source, np.ndarray | torch.Tensor):
            yield from self._array(source, None)
        elif isinstance(source, Dataset):
            items: Any = source
            ordered = items if isinstance(source, IterableDataset) else (items[i] for i in range(len(items)))
            yield from self._items(ordered, labelled, single=True)
        elif isinstance(source, list | tuple) and source and all(isinstance(s, str | os.PathLike) for s in source):
            if all(Path(s).suffix.lower() in files.SUFFIXES for s in source):
                yield from self._files([Path(s) for s in source], [os.fspath(s) for s in source], None)
            else:
                for part in source:
                    yield from self._parts(part, split, labelled)
        elif isinstance(source, Iterable):
            yield from self._items(source, labelled, single=False)
        else:
            raise InputError(f"a {type(source).__name__} is not a source; give a path, an array, a Dataset or batches")

    def _path(self, path: Path, split: str, labelled: bool) -> Iterator[Images]:
        if not path.exists():
            if str(path) not in files.DOWNLOADS:
                raise InputError(f"{path} does not exist; give a path, or one of {', '.join(files.DOWNLOADS)}")
            yield from self._parts(files.download(str(path), split), split, labelled)
        elif files.idx_files(path) if path.is_dir() else "idx3" in path.name:
            x, y = files.read_idx(path, split)
            yield from self._array(x, y if labelled else None)
        elif path.is_dir():
            paths = files.image_files(path)
            names = [files.relative_name(file, path) for file in paths]
            classes = [name.split("/")[0] if "/" in name else None for name in names]
            yield from self._files(paths, names, classes if any(classes) else None)
        elif path.suffix.lower() in (".npy", ".npz"):
            x, y = files.read_numpy(path, split)
            try:
                yield from self._array(x, y if labelled else None)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        else:
            yield from self._files([path], [path.name], None)

    def _files(self, paths: list[Path], names: list[str], labels: list[str | None] | None) -> Iterator[Images]:
        def decode(some: list[Path]) -> list[Array]:
            return [read_image(path, self.size, self.channels) for path in some]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(paths), BATCH):
                rows = slice(start, start + BATCH)
                decoded = pool.map(decode, [paths[rows][i : i + 4] for i in range(0, len(names[rows]), 4)])
                yield Images(np.stack(list(itertools.chain(*decoded))), labels and labels[rows], names[rows])

    def _array(self, x: Any, y: Any, names: Any = None) -> Iterator[Images]:
        array, labels = as_nhwc(_numpy(x)), None if y is None else _labels(y)
        area = array.shape[1] * array.shape[2]
        if area > MAX_PIXELS:
            raise InputError(f"an image has {area:,} pixels, and the limit is {MAX_PIXELS:,}; shrink it")
        if labels is not None:
            _require_count(len(array), len(labels))
        step = max(1, min(BATCH, 2**24 // area))
        for rows in (slice(start, start + step) for start in range(0, len(array), step)):
            yield Images(fit(array[rows], self.size, self.channels), labels and labels[rows], names and names[rows])

    def _items(self, items: Iterable[Any], labelled: bool, single: bool) -> Iterator[Images]:
        """Items are batches or, from a Dataset, single images; either may come paired with labels."""

        def each() -> Iterator[Images]:
            for item in items:
                if isinstance(item, Images):
                    yield from self._parts(item, "train", labelled)
                    continue
                x, y = (*item, None)[:2] if isinstance(item, list | tuple) else (item, None)
                if isinstance(x, Image.Image):
                    x = x if x.mode in ("L", "RGB") else x.convert("RGBA")
                x = _numpy(x)
                one = x.ndim == 2 or (x.ndim == 3 and (single or x.shape[2] <= 4))
                yield from self._array(x[None] if one else x, None if y is None or not labelled else [y] if one else y)

        parts = each()
        if not single:
            yield from parts
        while group := list(itertools.islice(parts, 64)):
            exact = all(part.pixels.dtype == np.float32 for part in group)
            yield replace(join(group), pixels=np.concatenate([part.pixels for part in group])) if exact else join(group)


def _numpy(x: Any) -> Array:
    if isinstance(x, torch.Tensor):
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    return np.asarray(x)


def _labels(values: Any) -> list[Label | None]:
    """Whole numbers stay numbers and text stays text. None, NaN and empty text mark unlabelled images."""
    if hasattr(values, "shape"):
        if len(values.shape) == 0 or tuple(values.shape[1:]) not in ((), (1,)):
            raise InputError(f"the labels have shape {tuple(values.shape)}; give one class an image, not one-hot rows")
        values = _numpy(values).reshape(-1).tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError("labels must be a sequence with one class an image, or True for the source's own")
    labels: list[Label | None] = []
    for value in values:
        value = value.item() if hasattr(value, "item") else value
        value = value.decode() if isinstance(value, bytes) else value
        if value is None or value == "" or value != value:
            labels.append(None)
        elif isinstance(value, str | int) or (isinstance(value, float) and value.is_integer()):
            labels.append(int(value) if isinstance(value, float) else value)
        else:
            raise InputError(f"the label {value!r} is neither text nor a whole number")
    return labels


def _require_count(images: int, labels: int) -> None:
    if images != labels:
        raise InputError(f"there are {images} images and {labels} labels; give one label an image")


def _paired(images: Images, targets: Images) -> Array:
    """Files pair by name, whatever their extensions; arrays pair by position."""
    if images.names is None or targets.names is None:
        if len(images) != len(targets):
            raise InputError(f"there are {len(images)} images and {len(targets)} targets; give one target an image")
        return targets.pixels
    rows = {os.path.splitext(name)[0]: row for row, name in enumerate(targets.names)}
    stems = [os.path.splitext(name)[0] for name in images.names]
    if len(rows) < len(targets):
        raise InputError(f"{targets.name} holds two files of one name; keep one target an image")
    if unpaired := sorted(rows.keys() ^ set(stems)):
        raise InputError(f"{unpaired[0]} is in only one of {images.name} and {targets.name}; give both the same names")
    return targets.pixels[[rows[stem] for stem in stems]]
