"""Reading any kind of source as batches of images at the run's size."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlife.data.files import own_errors
from fastlife.data.images import Images, join
from fastlife.data.items import is_shuffled, is_stream
from fastlife.data.label_tables import LabelTable
from fastlife.data.labels import as_labels, require_count
from fastlife.data.parts import Opener, Part
from fastlife.errors import InputError
from fastlife_export.batches import Format
from fastlife_export.depth import of_known_depth
from fastlife_export.errors import listed, unreadable

__all__ = ["Reader", "Source", "is_stream", "name_of"]

Source = (
    Any  # a path, a name, a picture, an array, a tensor, a Dataset, `Images`, or an iterable of pictures or batches
)
log = logging.getLogger("fastlife")


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, Images) else "images"


@dataclass(frozen=True)
class Reader:
    size: int = 32
    channels: int = 3
    bits: int | None = None  # the depth of data in 16-bit files
    skip_unreadable: bool = False
    view: int | None = None  # the side of the `views` that each batch also carries

    def __post_init__(self) -> None:
        if self.bits is not None and self.bits not in range(1, 17):
            raise InputError(f"--bits is {self.bits}; give the depth of the data in 16-bit files, from 1 to 16")

    def read(
        self, source: Source, labels: Any = None, split: str = "train", targets: Source = None, name: str | None = None
    ) -> Images:
        """The whole source, decoded once and without views.

        `labels` is a sequence, a mapping by file name, the path of a label file, or True for the source's own.
        """
        without_views = replace(self, view=None)
        images = join(without_views.batches(source, labels, split), name or name_of(source))
        return images if targets is None else self.paired(images, source, targets, split)

    def batches(
        self, source: Source, labels: Any = None, split: str = "train", optional: bool = False
    ) -> Iterator[Images]:
        """The source bit by bit. With `optional`, a source that has no labels of its own is accepted."""
        name = name_of(source)
        count = 0
        with own_errors():
            table = LabelTable.given(labels)
            form = Format(self.size, self.channels, self.bits, self.view)
            parts = Opener(form, split, labels is True, table).parts(source)
            if table is None and labels is not None and not isinstance(labels, bool):
                parts = _labelled_in_order(parts, labels, source)
            for part in of_known_depth(self._readable(parts, source), name):
                if part.images.labels is None and table is not None:
                    raise InputError(f"{name} has no file names to look labels up by; give one label an image")
                if part.images.labels is None and labels is True and not optional:
                    raise InputError(
                        f"{name} has no labels; put the images in one sub-folder a class, give a --label-file, "
                        "or store y beside x"
                    )
                count += len(part)
                yield replace(part.images, name=name)
        if not count:
            raise InputError(f"{name} holds no images")
        if table is not None:
            table.report()

    def _readable(self, parts: Iterable[Part], source: Source) -> Iterator[Part]:
        """After a failure the rest is still decoded, so that one error names every unreadable file."""
        failures = []
        position = 0
        any_read = False
        for part in parts:
            for row, reason in part.failures.items():
                name = _picture_name(source, part.images, row, position)
                failures.append((name, reason))
                if self.skip_unreadable:
                    log.warning("skipped %s (%s)", name, reason)
            position += len(part)
            if failures and not self.skip_unreadable:
                if is_stream(source):
                    break
            elif len(part.failures) < len(part):
                any_read = True
                yield _without_failures(part)
        if failures and not self.skip_unreadable:
            raise unreadable(failures, ", or give --skip-unreadable")
        if failures and not any_read:
            raise unreadable(failures)

    def paired(self, images: Images, source: Source, targets: Source, split: str = "train") -> Images:
        """`images`, which were read from `source`, with their targets."""
        if is_shuffled(source) or is_shuffled(targets):
            raise InputError("a shuffled DataLoader would pair images with the wrong targets; give its dataset")
        return self._paired(images, self.read(targets, None, split))

    def _paired(self, images: Images, targets: Images) -> Images:
        """Files pair by name, whatever their extensions; arrays pair by position."""
        if images.names is None or targets.names is None:
            if len(images) != len(targets):
                raise InputError(f"there are {len(images)} images and {len(targets)} targets; give one target an image")
            return replace(images, targets=targets.pixels)
        rows = {os.path.splitext(name)[0]: row for row, name in enumerate(targets.names)}
        stems = [os.path.splitext(name)[0] for name in images.names]
        if len(rows) < len(targets):
            raise InputError(f"{targets.name} holds two files of one name; keep one target an image")
        unpaired = sorted(rows.keys() ^ set(stems))
        if unpaired:
            if not self.skip_unreadable or rows.keys().isdisjoint(stems):
                raise InputError(
                    f"{unpaired[0]} is in only one of {images.name} and {targets.name}; give both the same names"
                )
            log.warning("skipped %s, for lack of a readable partner", listed(unpaired, len(unpaired)))
            images = images[np.flatnonzero([stem in rows for stem in stems])]
        return replace(images, targets=targets.pixels[[rows[stem] for stem in stems if stem in rows]])


def _labelled_in_order(parts: Iterable[Part], values: Any, source: Source) -> Iterator[Part]:
    if is_shuffled(source):
        raise InputError(
            "a shuffled DataLoader would give the labels to the wrong images; "
            "give its dataset, or labels=True if its batches hold the labels"
        )
    labels = as_labels(values)
    count = 0
    for part in parts:
        own = labels[count : count + len(part)]
        count += len(part)
        if count <= len(labels):
            yield replace(part, images=replace(part.images, labels=own))
        elif is_stream(source):
            raise InputError(f"{name_of(source)} has more images than the {len(labels)} labels; give one an image")
    if count:
        require_count(count, len(labels))


def _without_failures(part: Part) -> Part:
    if not part.failures:
        return part
    rows = np.delete(np.arange(len(part)), list(part.failures))
    return Part(part.images[rows], part.peak, {})


def _picture_name(source: Source, images: Images, row: int, position: int) -> str:
    """`position` is that of the first of `images` in the source."""
    if images.names is None:
        return f"image {position + row}"
    if not isinstance(source, str | os.PathLike):
        return images.names[row]
    path = os.fspath(source)
    is_the_picture = os.path.basename(path) == images.names[row]
    return path if is_the_picture else os.path.join(path, images.names[row])
