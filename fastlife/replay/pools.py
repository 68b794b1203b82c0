"""Replay from generators that are too slow for a training step. Their images are drawn once, and used many times."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fastlife.data.tensors import to_pixels, to_tensor
from fastlife.replay.sources import Generated, Pixels, Source, Stored, WeightedRows
from fastlife.replay.table import Batch, Table
from fastlife.training import distributed

CPU_BATCH, GPU_BATCH = 64, 1024
TIMED_AS = "pools"  # among the seconds of a task's record
POOL_VALUES = 2**26  # the most that a pool holds
SLOW_VIEWS = 16  # how often a network draws one image of a slow generator's pool, on average


class Pool:
    """One generator's images, by cluster id. No run saves them."""

    def __init__(self, draw: Callable[[Tensor], Tensor]) -> None:
        """draw(codes) gives an image for each."""
        self.draw = draw
        self.pixels: dict[int, Tensor] = {}

    def fresh(self, rows: Tensor, table: Table) -> Tensor:
        """New images, which the pool does not keep."""
        batch = GPU_BATCH if table.device.type == "cuda" else CPU_BATCH
        with torch.no_grad(), distributed.alone():
            return torch.cat([self.draw(codes) for codes in table.code_of(rows).split(batch)])

    def at_least(self, counts: Tensor, table: Table) -> list[Tensor]:
        """The pixels of each row that has a count, after drawing those that are missing."""
        ids = table.id.tolist()
        missing = (counts - torch.tensor([len(self.pixels.get(id, ())) for id in ids])).clamp(min=0)
        if missing.any():
            rows = torch.arange(len(table)).repeat_interleave(missing).to(table.device)
            drawn = torch.from_numpy(to_pixels(self.fresh(rows, table)))
            for id, own in zip(ids, drawn.split(missing.tolist()), strict=True):
                self.pixels[id] = torch.cat([self.pixels.get(id, own[:0]), own])
        return [self.pixels[id] for id in table.id[counts > 0].tolist()]

    def clear(self) -> None:
        self.pixels = {}


class Pooled:
    """Draws rows by weight, and for each one of its images."""

    def __init__(self, pixels: Pixels, rows: Tensor, weights: Tensor) -> None:
        """`rows` has each image's."""
        self.pixels, self.rows = pixels, rows.to(pixels.device)
        self.choose = WeightedRows((weights / rows.bincount(minlength=len(weights)))[rows], 1, pixels.device)

    @property
    def capturable(self) -> bool:
        return self.pixels.on_device

    def __call__(self, count: int) -> Batch:
        chosen = self.choose(count)
        return Batch(self.pixels[chosen], self.rows[chosen])


class Slow:
    """Calling it draws new images. Training draws from `pooled` instead."""

    capturable = False

    def __init__(self, pools: Mapping[int, Pool], weights: Tensor, table: Table) -> None:
        """`pools` are by expert id."""
        self.pools, self.weights, self.table = pools, weights, table

    def __call__(self, count: int) -> Batch:
        rows = WeightedRows(self.weights, 1, self.table.device)(count)
        experts = self.table.expert_of(rows)
        parts = [self.pools[id].fresh(rows[experts == id], self.table) for id in experts.unique().tolist()]
        return Batch(torch.cat(parts)[experts.argsort(stable=True).argsort()], rows)

    def _held(self, counts: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each row that has a count, with its pool's pixels: that many or more."""
        for id, pool in self.pools.items():
            own = counts * (self.table.expert == id)
            yield from zip(own.nonzero()[:, 0].tolist(), pool.at_least(own, self.table), strict=True)

    def _counts(self, count: int) -> Tensor:
        """[rows] by weight, rounded up."""
        return (count * self.weights / self.weights.sum()).ceil().long()

    def pooled(self, count: int) -> Pooled:
        """Of at least `count` images, with some for every row that has weight."""
        pixels, rows = _joined(self._held(self._counts(count)))
        return Pooled(Pixels(pixels, self.table.device), rows, self.weights)

    def distinct(self, count: int, batch: int) -> Iterator[Batch]:
        """About `count` images from the pools, each of them once."""
        counts, device = self._counts(count), self.table.device
        pixels, rows = _joined((row, own[: counts[row]]) for row, own in self._held(counts))
        for some, their_rows in zip(pixels.split(batch), rows.split(batch), strict=True):
            yield Batch(to_tensor(some, device), their_rows.to(device))


def _joined(held: Iterable[tuple[int, Tensor]]) -> tuple[Tensor, Tensor]:
    """All the pixels, and each image's row."""
    rows, pixels = zip(*held, strict=True)
    return torch.cat(pixels), torch.tensor(rows).repeat_interleave(torch.tensor([len(own) for own in pixels]))


def _drawn_now(source: Source, count: int, device: torch.device) -> Stored:
    pixels, rows = [], []
    with torch.no_grad(), distributed.alone():
        for batch in in_batches(source, count, 128):
            pixels.append(torch.from_numpy(to_pixels(batch.images)))
            rows.append(batch.rows)
    return Stored.of(torch.cat(pixels), torch.cat(rows), device)


def in_batches(source: Source, count: int, batch: int) -> Iterator[Batch]:
    """About `count` different images."""
    if isinstance(source, Slow):
        return source.distinct(count, batch)
    return (source(len(part)) for part in torch.arange(count).split(batch))


def for_training(source: Source, count: int, steps: int, image_values: int) -> Source:
    """One that is quick enough to give `count` images in each of the steps.

    Generators that the kernels cannot take would run one after another, so their images are drawn beforehand too.
    """
    most = POOL_VALUES // image_values
    if isinstance(source, Generated) and not source.capturable:
        return _drawn_now(source, min(most, count * max(16, steps)), source.positions.device)
    if isinstance(source, Slow):
        return source.pooled(min(most, math.ceil(count * steps / SLOW_VIEWS)))
    return source
