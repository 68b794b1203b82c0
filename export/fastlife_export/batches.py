"""Pictures and arrays as batches of pixels at a run's size. Training and the runtime both read through here."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .pictures import UnreadableError, as_array, decode, decode_array
from .preprocess import Array, as_nhwc, concatenated, fit, view

BATCH = 512
BATCH_WITH_VIEWS = 64
BATCH_PIXELS = 2**24
SMALL_PIXELS = 128 * 128  # pictures up to this size are quicker to stretch together
log = logging.getLogger("fastlife")


@dataclass(frozen=True)
class Format:
    size: int
    channels: int
    bits: int | None = None  # the depth of data in 16-bit files
    view: int | None = None  # the side of a second, colour copy of each picture

    @property
    def batch(self) -> int:
        return BATCH if self.view is None else BATCH_WITH_VIEWS

    @property
    def decoded_side(self) -> int:
        """How far a JPEG may shrink as it is decoded."""
        return max(8 * self.size, self.view or 0)


@dataclass(frozen=True)
class Batch:
    pixels: Array  # [n, size, size, channels]: uint8, or float32 for floats that fit already
    views: Array | None = None  # uint8 [n, view, view, 3]
    peak: int = 0  # the highest 16-bit value whose depth was assumed
    failures: dict[int, str] = field(default_factory=dict)  # by row, why a picture is unreadable. Those rows are black
    side: int = 0  # the longest that any picture had, as it was decoded

    def __len__(self) -> int:
        return len(self.pixels)


def joined(batches: Sequence[Batch]) -> Batch:
    failures = {}
    start = 0
    for batch in batches:
        failures.update({start + row: reason for row, reason in batch.failures.items()})
        start += len(batch)
    pixels = concatenated([batch.pixels for batch in batches])
    views = [batch.views for batch in batches if batch.views is not None]
    peak = max(batch.peak for batch in batches)
    return Batch(pixels, np.concatenate(views) if views else None, peak, failures, max(batch.side for batch in batches))


def _fitted(values: Array, form: Format, peak: int = 0) -> Batch:
    views = None if form.view is None else view(values, form.view)
    return Batch(fit(values, form.size, form.channels), views, peak, side=max(values.shape[1:3]))


def read_pictures(pictures: Iterable[Any], form: Format) -> Batch:
    """Pictures in any form, at least one, each decoded once."""
    failures = {}
    peaks = [0]

    def decoded() -> Iterator[Array]:
        for row, picture in enumerate(pictures):
            try:
                values, peak = decode(picture, form.decoded_side, form.bits)
            except UnreadableError as error:
                failures[row] = str(error)
                yield np.zeros((1, 1, 1), np.uint8)
            else:
                peaks.append(peak)
                yield values

    parts = []
    for (shape, _), alike in itertools.groupby(decoded(), lambda values: (values.shape, values.dtype)):
        if shape[0] * shape[1] <= SMALL_PIXELS:
            parts.append(_fitted(np.array(list(alike)), form))
        else:
            parts.extend(_fitted(values[None], form) for values in alike)
    whole = joined(parts)
    return Batch(whole.pixels, whole.views, max(peaks), failures, whole.side)


def as_images(source: Any) -> Array:
    """An array or tensor that is a whole source, as NHWC. It may be one HWC picture."""
    array = as_array(source)
    if array.ndim == 3 and array.shape[2] in (1, 3, 4) and min(array.shape[:2]) > 4:
        return array[None]
    if array.ndim == 3 and len(array) == 3:
        log.warning("the shape %s is read as three grey images; put one CHW picture in a list", array.shape)
    return as_nhwc(array)


def read_array(array: Array, form: Format) -> Iterator[Batch]:
    """NHWC images, a few at a time, so that a memory-mapped file is never loaded whole."""
    area = array.shape[1] * max(array.shape[2], form.size, form.view or 0)
    step = max(1, min(form.batch, BATCH_PIXELS // area))
    for start in range(0, len(array), step):
        values, peak = decode_array(array[start : start + step], form.bits)
        yield _fitted(values, form, peak)
