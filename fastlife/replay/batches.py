"""The batches of one objective: so many images from each of several sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastlife.replay.sources import Source
from fastlife.replay.table import Batch, Table
from fastlife.training import distributed


def split(count: int, new_share: float) -> tuple[int, int]:
    """`count` as new and old images. Both are multiples of 8 where they can be, so that up to 8 ranks share them."""
    if new_share in (0, 1) or not count:
        return (count, 0) if new_share else (0, count)
    unit = max(8 if count >= 32 and count % 8 == 0 else 1, distributed.world())
    new = max(unit, min(count - unit, round(count * new_share / unit) * unit))
    return new, count - new


def joined(batches: Sequence[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else Batch(*map(torch.cat, zip(*batches, strict=True)))


class WithinTask(NamedTuple):
    """The first images of a batch, which a classifier is to tell apart only from the task's other labels."""

    images: int
    labels: Tensor  # the indices of the task's
    other_labels: Tensor


@dataclass
class Batches:
    """Calling it draws one. It is false where it has no source."""

    parts: Sequence[tuple[Source | None, int]]
    table: Table
    steps: int
    pace: float = 1.0
    new: int = 0  # how many of a batch stand for the task; they come first
    within_task: WithinTask | None = None

    def __post_init__(self) -> None:
        self.sources = [(source, count) for source, count in self.parts if source and count]

    def __bool__(self) -> bool:
        return bool(self.sources)

    def __call__(self) -> Batch:
        return joined([source(count) for source, count in self.sources])

    @property
    def size(self) -> int:
        return sum(count for _, count in self.sources)

    @property
    def new_here(self) -> int:
        """This rank's share of `new`."""
        return self.new // distributed.world()

    @property
    def capturable(self) -> bool:
        return all(source.capturable for source, _ in self.sources)
