"""CGKD's short-term memory: it cuts a stream into chunks that each hold one kind of image."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastlife.data.images import Images, join
from fastlife.growth.calibration import Sample
from fastlife.ops import Moments, frechet_distance

WINDOW = 256  # images a check: a change is seen in the first or the second window that holds it
SHORTEST = 32  # images in a chunk that a change cuts


class Chunk(NamedTuple):
    images: Images
    last: bool  # a change, or the stream's end, comes next
    read: int  # images read from the start of this chunk when it was cut


class ShortTermMemory:
    """Holds at most `capacity` images and two batches. What it yields depends on the images alone, not on their
    batches or on earlier chunks, so a stream can be resumed at any chunk's start."""

    def __init__(
        self, stream: Iterable[Images], capacity: int, features: Callable[[Images], Tensor], threshold: float | None
    ) -> None:
        """Without a threshold it looks for no changes, and yields the whole memory each time that it fills."""
        self.stream, self.capacity, self.features, self.threshold = iter(stream), capacity, features, threshold
        self.held: list[Images] = []
        self.rows: list[Tensor] = []  # the features of the first images held

    def _fill(self, count: int) -> int:
        """Returns how many of `count` images there are."""
        have = sum(map(len, self.held))
        while have < count and (batch := next(self.stream, None)) is not None:
            self.held.append(batch)
            have += len(batch)
        return min(have, count)

    def _between(self, start: int, end: int) -> Images:
        parts = []
        for batch in self.held:
            if start < len(batch) and end > 0:
                parts.append(batch[max(0, start) : end])
            start, end = start - len(batch), end - len(batch)
        return join(parts)

    def _rows(self, start: int, end: int) -> Tensor:
        if (done := sum(map(len, self.rows))) < end:
            self.rows = [torch.cat([*self.rows, self.features(self._between(done, end))])]
        return self.rows[0][start:end]

    def _cut(self, count: int, last: bool, read: int) -> Chunk:
        chunk = Chunk(self._between(0, count), last, read)
        self.rows = [rows[count:] for rows in self.rows]
        while self.held and count >= len(self.held[0]):
            count -= len(self.held.pop(0))
        self.held[:1] = [batch[count:] for batch in self.held[:1]]
        return chunk

    def _change(self, end: int, before: Moments) -> int | None:
        """Where the stream changed, if the window that ends at `end` is unlike the images before it."""
        window = self._rows(max(before.count // 2, end - WINDOW), end)
        sample = Sample(Moments.of(window[::2]), Moments.of(window[1::2]))
        if (
            self.threshold is None
            or sample.score(before, float(frechet_distance(before, sample.moments))) <= self.threshold
        ):
            return None
        # The cut that best separates the means on its two sides, in units of the features' own spread.
        start = max(0, end - 3 * WINDOW)
        rows = self._rows(start, self._fill(end + SHORTEST)).double()
        values, vectors = torch.linalg.eigh(rows.T.cov())
        sums = ((rows - rows.mean(0)) @ vectors * (values + 1e-3 * values.mean() + 1e-12).rsqrt()).cumsum(0)
        cuts = torch.arange(SHORTEST, len(rows) - SHORTEST + 1)
        return start + int(cuts[(sums[cuts - 1].square().sum(1) / (cuts * (len(rows) - cuts))).argmax()])

    def _next(self) -> Chunk | None:
        if self.threshold is None:
            end = self._fill(self.capacity + SHORTEST)
            last = end < self.capacity + SHORTEST
            return self._cut(end if last else self.capacity, last, end) if end else None
        before, seen = None, 0
        while seen < self.capacity:
            end = self._fill(seen + WINDOW)
            if end == seen:
                return self._cut(end, True, end) if end else None
            if before is not None and (change := self._change(end, before)) is not None:
                return self._cut(change, True, self._fill(end + SHORTEST))
            window = Moments.of(self._rows(seen, end))
            before, seen = window if before is None else before + window, end
        return self._cut(seen // 2, False, seen)  # half stays, so that a domain's last chunk is never a small one

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._next, None)
