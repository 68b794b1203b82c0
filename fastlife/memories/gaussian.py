"""The memory of a backbone's features: sums over images, kept by task.

Sums do not depend on the order or size of the tasks. Dropping a task's is exact, and so is adding another run's.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastlife.ops import Moments


def _triangle(width: int) -> tuple[Tensor, Tensor]:
    rows, columns = torch.triu_indices(width, width)
    return rows, columns


def _gram(rows: Tensor) -> Tensor:
    """rows^T rows in float64."""
    moments = Moments.of(rows)
    return moments.scatter.addr_(moments.mean, moments.mean, alpha=len(rows))


def scatter_of(parts: Sequence[Tensor], width: int) -> Tensor:
    """[width, width] the sum of scatter matrices, each in either of the forms of `ClassMoments.scatter`."""
    upper = torch.zeros(width, width, dtype=torch.float64)
    if triangles := [part.double() for part in parts if part.ndim == 1]:
        upper[_triangle(width)] = sum(triangles[1:], triangles[0])
    total = upper + upper.triu(1).T
    factors = [part.double() for part in parts if part.ndim == 2 and len(part)]
    return total + _gram(torch.cat(factors)) if factors else total


def _principal_axes(rows: Tensor) -> Tensor:
    """The same scatter in one row fewer, none of which is one image's. The rows must have that much less rank."""
    return torch.linalg.eigh(rows @ rows.T).eigenvectors[:, 1:].T @ rows


@dataclass(frozen=True)
class ClassMoments:
    """Each class's count and mean, and the scatter of all the images about their classes' means."""

    labels: Sequence[str | None]  # None for unlabelled images
    counts: Tensor
    means: Tensor  # [classes, d]
    scatter: Tensor  # its upper triangle, flat; or, while that is not of full rank, a factor F [rank, d] of F^T F
    freedom: int  # the scatter's degrees of freedom

    @classmethod
    def of(cls, features: Tensor, labels: Sequence[str | None]) -> "ClassMoments":
        singles = cls(labels, torch.ones(len(labels), dtype=torch.int64), features, features[:0], 0)
        return cls.total([singles])

    def _factors(self) -> Sequence[Tensor]:
        """A factor has its rows class by class, so that a class can be taken out of it."""
        return self.scatter.split((self.counts - 1).tolist())

    @classmethod
    def total(cls, parts: Sequence["ClassMoments"], separable: bool = True) -> "ClassMoments":
        """Classes of one name become one. Without `separable`, the scatter is a triangle whatever its rank."""
        named = [label for part in parts for label in part.labels]
        labels = sorted(set(named), key=str)
        position = {label: index for index, label in enumerate(labels)}
        index = torch.tensor([position[label] for label in named])
        counts = torch.cat([part.counts for part in parts])
        means = torch.cat([part.means for part in parts]).double()
        width = means.shape[1]

        totals = torch.zeros(len(labels), dtype=torch.int64).index_add_(0, index, counts)
        joint_means = (
            means.new_zeros(len(labels), width).index_add_(0, index, counts[:, None] * means) / totals[:, None]
        )
        between = counts[:, None].sqrt() * (means - joint_means[index])
        freedom = sum(part.freedom for part in parts) + len(named) - len(labels)
        if separable and freedom < width and all(part.scatter.ndim == 2 for part in parts):
            factors = [factor for part in parts for factor in part._factors()]
            rows = []
            for number in range(len(labels)):
                members = (index == number).nonzero()[:, 0]
                rows += [*(factors[member] for member in members), _principal_axes(between[members]).float()]
            scatter = torch.cat(rows)
        else:
            scatter = scatter_of([between, *(part.scatter for part in parts)], width)[_triangle(width)].float()
        return cls(labels, totals, joint_means.float(), scatter, freedom)

    def in_order(self, labels: Sequence[str]) -> "ClassMoments":
        """Its scatter must be a triangle."""
        position = {label: index for index, label in enumerate(self.labels)}
        order = [position[label] for label in labels]
        return replace(self, labels=labels, counts=self.counts[order], means=self.means[order])

    def without(self, label: str) -> "ClassMoments":
        """From a triangle, the class's share of the scatter cannot be taken out."""
        kept = [own != label for own in self.labels]
        labels = [own for own in self.labels if own != label]
        rest = replace(self, labels=labels, counts=self.counts[kept], means=self.means[kept])
        if self.scatter.ndim == 1:
            return rest
        scatter = self.scatter[torch.tensor(kept).repeat_interleave(self.counts - 1)]
        return replace(rest, scatter=scatter, freedom=len(scatter))


Key = tuple[str, bool]  # a task's name, and whether these of its images have labels


class GaussianMemory:
    def __init__(self, sums: Mapping[Key, ClassMoments] | None = None) -> None:
        self.sums = dict(sums or {})

    def plus(self, others: Iterable[tuple[Key, ClassMoments]]) -> "GaussianMemory":
        sums = dict(self.sums)
        for key, moments in others:
            sums[key] = ClassMoments.total([sums[key], moments]) if key in sums else moments
        return GaussianMemory(sums)

    def total(self, labelled: bool) -> ClassMoments | None:
        parts = [moments for key, moments in sorted(self.sums.items()) if key[1] == labelled]
        return ClassMoments.total(parts, separable=False) if parts else None

    def without_tasks(self, names: set[str]) -> "GaussianMemory":
        return GaussianMemory({key: moments for key, moments in self.sums.items() if key[0] not in names})

    def without_label(self, label: str) -> "GaussianMemory":
        rest = {key: moments.without(label) for key, moments in self.sums.items()}
        return GaussianMemory({key: moments for key, moments in rest.items() if moments.labels})

    def renamed(self, names: Mapping[str, str]) -> "GaussianMemory":
        return GaussianMemory(
            {
                key: replace(moments, labels=[label and names.get(label, label) for label in moments.labels])
                for key, moments in self.sums.items()
            }
        )

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"task": task, "labels": list(moments.labels), "freedom": moments.freedom}
            for (task, _), moments in self.sums.items()
        ]

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{number}/{name}": getattr(moments, name)
            for number, moments in enumerate(self.sums.values())
            for name in ("counts", "means", "scatter")
        }

    @classmethod
    def restored(cls, description: Sequence[Mapping[str, Any]], tensors: Mapping[str, Tensor]) -> "GaussianMemory":
        sums = {}
        for number, own in enumerate(description):
            counts, means, scatter = (tensors[f"{number}/{name}"] for name in ("counts", "means", "scatter"))
            labelled = own["labels"][0] is not None
            sums[own["task"], labelled] = ClassMoments(own["labels"], counts, means, scatter, own["freedom"])
        return cls(sums)
