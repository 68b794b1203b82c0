"""A set of images at the run's size, with their labels and names."""

import functools
import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlife.errors import InputError, writing
from fastlife.types import Array, Label
from fastlife_export.preprocess import to_uint8

MEMORY_BYTES = 2**30  # larger sets go to a nameless temporary file, which vanishes with the process
MAX_BYTES = 2**38


@dataclass(frozen=True)
class Images:
    pixels: Array  # [n, size, size, channels]
    labels: Sequence[Label | None] | None = None  # None within marks an unlabelled image
    names: Sequence[str] | None = None
    targets: Array | None = None  # the paired images of a translation task
    name: str = "images"
    views: Array | None = None  # uint8 [n, view, view, 3]: the same pictures at a backbone's size
    features: Array | None = None  # [n, d]
    side: int = 0  # in a batch from a reader: the longest that any picture had

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: slice | Array) -> "Images":
        def take(values: Any) -> Any:
            if values is None or isinstance(rows, slice) or isinstance(values, np.ndarray):
                return None if values is None else values[rows]
            return [values[i] for i in rows]

        return Images(
            self.pixels[rows],
            labels=take(self.labels),
            names=take(self.names),
            targets=take(self.targets),
            name=self.name,
            views=take(self.views),
            features=take(self.features),
            side=self.side,
        )

    def sample(self, count: int, seed: int = 0) -> "Images":
        """At most `count` images in random order."""
        return self[np.random.default_rng(seed).permutation(len(self))[:count]]

    @functools.cached_property
    def digests(self) -> list[bytes]:
        """A hash of each image's pixels."""
        return _digests(self.pixels)

    def fingerprint(self, ordered: bool = False, bare: bool = False) -> str:
        """One hash of the content, whatever its names. With `bare`, labels and targets do not count."""
        rows = self.digests
        if self.labels is not None and not bare:
            rows = [
                row + ascii(None if label is None else str(label)).encode()
                for row, label in zip(rows, self.labels, strict=True)
            ]
        if self.targets is not None and not bare:
            rows = [row + target for row, target in zip(rows, _digests(self.targets), strict=True)]
        return hashlib.sha256(b"".join([b"in order", *rows] if ordered else sorted(rows))).hexdigest()


def _digests(pixels: Array) -> list[bytes]:
    return [hashlib.sha256(image.tobytes()).digest() for image in np.asarray(pixels)]


def join(parts: Iterable[Images], name: str | None = None) -> Images:
    """All parts as one set of uint8 images, without their views. There must be at least one."""
    held: list[Array] = []
    labels: list[Label | None] = []
    names: list[str] = []
    features: list[Array] = []
    labelled = False
    total = 0
    with tempfile.TemporaryFile() as spool:
        for part in parts:
            held.append(to_uint8(part.pixels))
            labelled |= part.labels is not None
            labels += [None] * len(part) if part.labels is None else part.labels
            names += part.names or []
            if part.features is not None:
                features.append(part.features)
            total += held[-1].nbytes
            if total > MAX_BYTES:
                raise InputError(f"a task is limited to {MAX_BYTES >> 30} GiB of pixels; use method cgkd for a stream")
            while total > MEMORY_BYTES and held:
                with writing(tempfile.gettempdir()):
                    spool.write(np.ascontiguousarray(held.pop(0)).data)
                    spool.flush()
        shape = (len(labels), *part.pixels.shape[1:])
        pixels = np.concatenate(held) if held else np.memmap(spool, np.uint8, "r+", shape=shape)
    return Images(
        pixels,
        labels=labels if labelled else None,
        names=names if len(names) == len(labels) else None,
        name=name or part.name,
        features=np.concatenate(features) if features and sum(map(len, features)) == len(labels) else None,
    )
