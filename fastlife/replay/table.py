"""Clusters, and the table through which a step finds an image's expert, label and code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fastlife.types import Label

UNLABELLED, POOLED = -1, -2  # in place of a label's index
POOL = ""  # the name under which rare labels are shown together; no real label is empty


@dataclass
class Cluster:
    """What a memory can be asked for: similar images of one label in one domain.

    A rare cluster only records a label that a handful of images had. No generator has learnt it.
    """

    id: int
    domain: int
    label: str | None  # its name; None for unlabelled images
    weight: float = 0.0  # in replay, counted in tasks
    images: int = 0  # that have had its label
    withheld: bool = False  # from replay, until a task brings its label again
    rare: bool = False
    tasks: list[str] = field(default_factory=list)  # the names of those that it has images of


class Batch(NamedTuple):
    images: Tensor
    rows: Tensor  # [n] each image's cluster, as a row of the table


def label_indices(labels: Sequence[Label]) -> dict[str | None, int]:
    """From a cluster's label to its index among the run's."""
    return {None: UNLABELLED, POOL: POOLED} | {str(label): index for index, label in enumerate(labels)}


class Table:
    """A row for each cluster, in the order of their ids. Its columns are on the CPU."""

    def __init__(
        self, clusters: Sequence[Cluster], experts: Sequence[int], codes: Tensor, labels: Sequence[Label]
    ) -> None:
        """`experts` and `codes` are each cluster's. The codes' device is the one that steps run on."""
        order = sorted(range(len(clusters)), key=lambda row: clusters[row].id)
        index = label_indices(labels)

        def column(values: Iterable[int], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(list(values), dtype=dtype)

        self.clusters, self.labels, self.device = [clusters[row] for row in order], len(labels), codes.device
        self.id = column(cluster.id for cluster in self.clusters)
        self.domain = column(cluster.domain for cluster in self.clusters)
        self.label = column(index[cluster.label] for cluster in self.clusters)
        self.rare = column((cluster.rare for cluster in self.clusters), torch.bool)
        self.expert = column(experts[row] for row in order)
        self.labelled = self.label >= 0
        self._expert, self._label, self._code = self.expert.to(self.device), self.label.to(self.device), codes[order]

    def __len__(self) -> int:
        return len(self.clusters)

    def expert_of(self, rows: Tensor) -> Tensor:
        return self._expert[rows]

    def label_of(self, rows: Tensor) -> Tensor:
        return self._label[rows]

    def code_of(self, rows: Tensor) -> Tensor:
        return self._code[rows]

    def rows(self, ids: Tensor) -> Tensor:
        return torch.searchsorted(self.id, ids.cpu())

    def weights(self, experts: Iterable[int] | None = None, withheld: bool = False, rare: bool = False) -> Tensor:
        """Zero outside `experts`, and for withheld and rare clusters unless they are asked for."""
        weights = torch.tensor(
            [cluster.weight if withheld or not cluster.withheld else 0 for cluster in self.clusters],
            dtype=torch.float64,
        )
        if experts is not None:
            weights = weights * torch.isin(self.expert, torch.tensor(list(experts), dtype=torch.int64))
        return weights if rare else weights * ~self.rare

    def groups(self) -> Tensor:
        """For each row, the first row with the same domain and label."""
        first: dict[object, int] = {}
        return torch.tensor([first.setdefault((c.domain, c.label, c.rare), row) for row, c in enumerate(self.clusters)])

    def by_label(self, values: Tensor) -> Tensor:
        """[labels] the sums of a column over each label's rows."""
        return values.new_zeros(self.labels).index_add_(0, self.label[self.labelled], values[self.labelled])

    def label_counts(self) -> Tensor:
        """[labels] how many images each has had."""
        return self.by_label(torch.tensor([cluster.images for cluster in self.clusters], dtype=torch.int64))

    def substitutes(self, domain: int) -> Tensor:
        """The rows that are drawn for a domain's rare labels: those of their pool, or else all of the domain's."""
        drawable = (self.domain == domain) & ~self.rare
        pool = drawable & (self.label == POOLED)
        return (pool if pool.any() else drawable).nonzero()[:, 0]
