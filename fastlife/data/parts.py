"""Every kind of source, part by part, at the run's size."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fastlife.data import arrays, downloads, parallel
from fastlife.data.archives import is_archive, open_archive
from fastlife.data.files import own_errors
from fastlife.data.images import Images
from fastlife.data.items import Item, is_stream, items_of
from fastlife.data.label_files import ColumnsError
from fastlife.data.label_tables import LabelTable
from fastlife.data.labels import as_label, as_labels, require_count
from fastlife.errors import InputError
from fastlife.types import Array, Label
from fastlife_export import naming
from fastlife_export.batches import Batch, Format, as_images, read_array, read_pictures
from fastlife_export.folders import Listing, composed, is_image, list_folder
from fastlife_export.layout import Layout, arrange
from fastlife_export.pictures import PATH, as_array, is_encoded
from fastlife_export.preprocess import as_nhwc

SOURCES = "a source is an image, a folder, zip or tar of images, or an .npy, .npz or idx file"
ADVICE = {
    (".csv", ".tsv", ".jsonl", ".xlsx"): "give the images as the source, and a CSV of their labels as --label-file",
    (".parquet", ".arrow"): "in Python, load it with the datasets library and give that",
    (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".wmv"): "save the video's frames as images",
    (".7z", ".rar", ".gz", ".zst"): "unpack it first",
}
STREAM_GROUP = 64
log = logging.getLogger("fastlife")


@dataclass(frozen=True)
class Part:
    images: Images
    peak: int  # as in Batch
    failures: dict[int, str]

    def __len__(self) -> int:
        return len(self.images)


def _parts(batches: Iterable[Batch], labels: Any = None, names: Any = None, features: Any = None) -> Iterator[Part]:
    """Gives each batch its rows of the labels, names and features."""
    start = 0
    for batch in batches:
        rows = slice(start, start + len(batch))
        start = rows.stop
        images = Images(
            batch.pixels,
            labels=None if labels is None else labels[rows],
            names=None if names is None else names[rows],
            views=batch.views,
            side=batch.side,
            features=None if features is None else features[rows],
        )
        yield Part(images, batch.peak, batch.failures)


@dataclass(frozen=True)
class Opener:
    form: Format
    split: str
    labelled: bool  # whether the source's own labels are wanted
    table: LabelTable | None  # labels by file name, in place of its own

    def parts(self, source: Any) -> Iterator[Part]:
        if isinstance(source, PATH):
            return self._path(Path(source).expanduser())
        if isinstance(source, Images):
            return self._images(source)
        if isinstance(source, np.ndarray | torch.Tensor):
            return self._array(as_images(source), None)
        if isinstance(source, Mapping) and any(naming.plain_split(str(key)) for key in source):
            return self.parts(self._split_of(source))
        if is_encoded(source):
            return self._items([source])
        if isinstance(source, list | tuple) and source and all(isinstance(item, PATH) for item in source):
            return self._paths([os.fspath(item) for item in source])
        if isinstance(source, Iterable | Dataset):
            return self._items(source)
        raise InputError(f"a {type(source).__name__} is not a source; give a path, an array, a Dataset or batches")

    def _split_of(self, splits: Mapping[Any, Any]) -> Any:
        """As in Hugging Face's DatasetDict."""
        for wanted in naming.PREFERRED[self.split]:
            for key in splits:
                if naming.plain_split(str(key)) == wanted:
                    return splits[key]
        raise InputError(f"the source has the splits {', '.join(map(str, splits))}; give one of them itself")

    def _path(self, path: Path) -> Iterator[Part]:
        if not path.exists():
            if str(path) not in downloads.DOWNLOADS:
                raise InputError(f"{path} does not exist; give a path, or one of {', '.join(downloads.DOWNLOADS)}")
            yield from self.parts(downloads.download(str(path), self.split))
        elif path.is_dir():
            yield from self._folder(path)
        elif is_archive(path):
            with open_archive(path) as listing:
                yield from self._listing(listing)
        elif path.suffix.lower() in (".npy", ".npz"):
            yield from self._stored(path, *arrays.read_numpy(path, self.split, self.labelled))
        elif "idx3" in path.name and not is_image(path.name):
            yield from self._stored(path, *arrays.read_idx(path, self.labelled))
        else:
            yield from self._file(path)

    def _file(self, path: Path) -> Iterator[Part]:
        for suffixes, advice in ADVICE.items():
            if path.suffix.lower() in suffixes:
                raise InputError(f"{path} is not supported: {SOURCES}; {advice}")
        batch = read_pictures([path], self.form)
        if batch.failures and not is_image(path.name):
            raise InputError(f"{path} cannot be read as an image; {SOURCES}")
        labels = self.table.labels([path.name], str(path.absolute().parent)) if self.table else None
        return _parts([batch], labels, [path.name])

    def _paths(self, paths: list[str]) -> Iterator[Part]:
        if not all(map(is_image, paths)):
            return itertools.chain.from_iterable(map(self.parts, paths))
        labels = self.table.labels(paths) if self.table else None
        return _parts(parallel.decoded(paths, self.form, len(paths)), labels, paths)

    def _folder(self, path: Path) -> Iterator[Part]:
        listing = list_folder(path)
        idx = [name for name in listing.names if "idx3" in name and arrays.IDX_IMAGES.search(name)]
        at_top = [name for name in idx if "/" not in name]
        if at_top or (idx and not any(map(is_image, listing.names))):
            return self._path(arrays.idx_of_split(path, at_top or idx, self.split))
        return self._listing(listing)

    def _listing(self, listing: Listing) -> Iterator[Part]:
        layout = arrange(listing, self.split)
        names = list(layout.classes)
        labels = self._listing_labels(listing, layout) if self.labelled or self.table else None
        batches = parallel.decoded(map(listing.fetch, names), self.form, len(names))
        return _parts(batches, labels, [composed(name) for name in names])

    def _listing_labels(self, listing: Listing, layout: Layout) -> list[Label | None] | None:
        """From the table that was given, or else the source's metadata files, or else its class folders."""
        names = list(layout.classes)
        has_classes = any(layout.classes.values())
        table = self.table
        try:
            table = table or LabelTable.own(listing, names)
        except ColumnsError as error:
            if not has_classes:
                raise
            log.warning("the folders give the labels, because %s", error)
        if table:
            left_out = [name for name in listing.names if name not in layout.classes]
            labels = table.labels(names, str(listing.path.absolute()), left_out)
            if table is not self.table:
                table.report()
            return labels
        if layout.inner_sets:
            raise InputError(f"{listing.path} holds several data sets; name one, such as {layout.inner_sets[0]}")
        label_of = {folder: as_label(folder) for folder in set(layout.classes.values())}
        return [label_of[folder] for folder in layout.classes.values()] if has_classes else None

    def _stored(self, path: Path, x: Array, y: Array | None) -> Iterator[Part]:
        try:
            with own_errors():
                yield from self._array(as_images(x), y)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _array(self, array: Array, y: Any) -> Iterator[Part]:
        return _parts(read_array(array, self.form), self._own_labels(y, len(array)))

    def _own_labels(self, y: Any, count: int) -> list[Label | None] | None:
        if y is None or not self.labelled:
            return None
        labels = as_labels(y)
        require_count(count, len(labels))
        return labels

    def _images(self, images: Images) -> Iterator[Part]:
        labels = self._own_labels(images.labels, len(images))
        if self.table and images.names:
            labels = self.table.labels(images.names)
        pixels = as_nhwc(as_array(images.pixels))
        if images.views is None or images.views.shape[1] != self.form.view:
            return _parts(read_array(pixels, self.form), labels, images.names, images.features)
        return _parts(self._with_views(pixels, images.views), labels, images.names, images.features)

    def _with_views(self, pixels: Array, views: Array) -> Iterator[Batch]:
        start = 0
        for first in range(0, len(pixels), self.form.batch):
            for batch in read_array(pixels[first : first + self.form.batch], replace(self.form, view=None)):
                yield replace(batch, views=views[start : start + len(batch)])
                start += len(batch)

    def _items(self, source: Any) -> Iterator[Part]:
        for single, items in itertools.groupby(items_of(source), lambda item: item.single):
            if not single:
                for item in items:
                    yield from self._batch(item)
            elif is_stream(source):
                yield from self._stream(items, STREAM_GROUP if isinstance(source, Dataset) else 1)
            else:
                yield from self._singles(items)

    def _batch(self, item: Item) -> Iterator[Part]:
        if isinstance(item.x, Images):
            return self._images(item.x)
        if isinstance(item.x, np.ndarray):
            return self._array(as_nhwc(item.x), item.y)
        return _parts(parallel.decoded(item.x, self.form), self._own_labels(item.y, len(item.x)))

    def _stream(self, items: Iterator[Item], length: int) -> Iterator[Part]:
        """A stream may be live, so it is not read ahead."""
        for group in itertools.batched(items, length):
            batch = read_pictures([item.x for item in group], self.form)
            yield from _parts([batch], self._item_labels([item.y for item in group]))

    def _singles(self, items: Iterable[Item]) -> Iterator[Part]:
        waiting: deque[Any] = deque()  # the labels of the pictures that are being decoded

        def pictures() -> Iterator[Any]:
            for item in items:
                waiting.append(item.y)
                yield item.x

        for batch in parallel.decoded(pictures(), self.form):
            yield from _parts([batch], self._item_labels([waiting.popleft() for _ in range(len(batch))]))

    def _item_labels(self, values: Sequence[Any]) -> list[Label | None] | None:
        return self._own_labels(values, len(values)) if any(value is not None for value in values) else None
