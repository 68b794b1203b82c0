"""Adding up a task's features in constant memory, with some kept aside to measure the accuracy on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastlife.data.images import Images
from fastlife.memories.gaussian import ClassMoments, GaussianMemory, Key

CHUNK = 4096  # images that wait to be added
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 1024


@dataclass
class Rows:
    """Some images' features, with a number from 0 to 1 that each one's content gives it."""

    features: Tensor = field(default_factory=lambda: torch.empty(0))
    labels: list[str | None] = field(default_factory=list)
    lots: Tensor = field(default_factory=lambda: torch.empty(0))

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(
            torch.cat([self.features, other.features]), self.labels + other.labels, torch.cat([self.lots, other.lots])
        )

    def where(self, wanted: Tensor | Sequence[bool]) -> "Rows":
        mask = torch.as_tensor(wanted, dtype=torch.bool)
        labels = [label for label, keep in zip(self.labels, mask.tolist(), strict=True) if keep]
        return Rows(self.features[mask], labels, self.lots[mask])

    def sums(self, task: str) -> Iterator[tuple[Key, ClassMoments]]:
        for labelled in (True, False):
            if own := self.where([(label is not None) == labelled for label in self.labels]):
                yield (task, labelled), ClassMoments.of(own.features, own.labels)


class Tally:
    def __init__(self) -> None:
        self.added = GaussianMemory()
        self.waiting = Rows()

    def add(self, images: Images) -> None:
        assert images.features is not None
        labels = [None if label is None else str(label) for label in images.labels or [None] * len(images)]
        lots = torch.tensor([int.from_bytes(digest[:3]) / 2**24 for digest in images.digests])
        self.waiting += Rows(torch.from_numpy(images.features), labels, lots)
        if len(self.waiting) >= CHUNK + MOST_HELD_OUT:
            self.settle()

    def absorb(self, other: "Tally") -> None:
        self.added = self.added.plus(other.added.sums.items())
        self.waiting += other.waiting

    def settle(self) -> None:
        """Adds all that waits, but for the held-out images: the labelled ones with the lowest lots."""
        rows = self.waiting
        labelled = torch.tensor([label is not None for label in rows.labels], dtype=torch.bool)
        lots = torch.where(labelled, rows.lots, 1)
        held_out = (lots < HELD_OUT_SHARE) & (lots.argsort(stable=True).argsort() < MOST_HELD_OUT)
        self.added = self.added.plus(rows.where(~held_out).sums(""))
        self.waiting = rows.where(held_out)

    def sums(self, task: str, names: Mapping[str, str]) -> list[tuple[Key, ClassMoments]]:
        """Of the added images, with their labels spelt as `names` has them."""
        return [((task, labelled), moments) for (_, labelled), moments in self.added.renamed(names).sums.items()]

    def saved(self) -> tuple[str, dict[str, Tensor]]:
        self.settle()
        description = json.dumps({"added": self.added.describe(), "waiting": self.waiting.labels})
        return description, self.added.tensors() | {"features": self.waiting.features, "lots": self.waiting.lots}

    @classmethod
    def restored(cls, description: str, tensors: Mapping[str, Tensor]) -> "Tally":
        tally, parts = cls(), json.loads(description)
        tally.added = GaussianMemory.restored(parts["added"], tensors)
        tally.waiting = Rows(tensors["features"], parts["waiting"], tensors["lots"])
        return tally


@dataclass(frozen=True)
class Tallied(Images):
    """A source of which only the sums are kept. Each image's hash stands in for its pixels."""

    tally: Tally = field(default_factory=Tally)
