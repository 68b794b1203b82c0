"""Streaming, mergeable mean and covariance in float64."""

import math
from dataclasses import dataclass
from types import ModuleType

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastlife.errors import InputError
from fastlife.ops import backends
from fastlife_kernels import blas

FLOATS = (torch.float32, torch.float64)


def kernels_for(x: Tensor, backend: str) -> ModuleType:
    return backends.kernels(backends.choose(backend, x, FLOATS))


def scatter_about(x: Tensor, mean: Tensor, backend: str) -> Tensor:
    kernels = kernels_for(x, backend)
    return blas.symmetric_gram(x, mean) if x.is_cuda and backend == "auto" else kernels.gram(x, shift=mean)


def rows_of(features: Tensor | ArrayLike) -> Tensor:
    """Checked features [n, d], as float32 or float64."""
    x = torch.as_tensor(features).detach()
    if x.ndim != 2 or not x.numel() or x.is_complex():
        raise InputError(f"the features are {x.dtype} {list(x.shape)}; give a real matrix [samples, features]")
    return x if x.dtype in FLOATS else x.float() if x.is_floating_point() else x.double()


def mean_of(x: Tensor) -> Tensor:
    """In float64. On the CPU a conversion is a copy, so it is made in small blocks."""
    rows = max(1, 2**17 // x.shape[1]) if x.is_cpu and x.dtype != torch.float64 else len(x)
    first, *rest = (block.sum(0, dtype=torch.float64) for block in x.split(rows))
    mean = sum(rest, first) / len(x)
    if not math.isfinite(mean.sum()):
        raise InputError("the features hold NaN or infinity; check the images and the feature network")
    return mean


@dataclass(frozen=True, eq=False)
class Moments:
    """`Moments.of(a) + Moments.of(b)` equals the moments of both batches together."""

    count: int
    mean: Tensor  # [d]
    scatter: Tensor  # [d, d], the sum of the centred rows' outer products

    @classmethod
    def of(cls, features: Tensor | ArrayLike, backend: str = "auto") -> "Moments":
        x = rows_of(features)
        mean = mean_of(x)
        return cls(len(x), mean, scatter_about(x, mean, backend))

    def __add__(self, other: "Moments") -> "Moments":
        if self.mean.shape != other.mean.shape:
            raise InputError(f"moments of {len(self.mean)} and {len(other.mean)} features cannot be merged")
        count, gap = self.count + other.count, other.mean - self.mean
        scatter = (self.scatter + other.scatter).addr_(gap, gap, alpha=self.count * other.count / count)
        return Moments(count, self.mean + gap * (other.count / count), scatter)

    def __radd__(self, other: int) -> "Moments":
        """Lets `sum` start from 0."""
        return self if other == 0 else NotImplemented

    @property
    def covariance(self) -> Tensor:
        require_two(self.count)
        return self.scatter / (self.count - 1)


def require_two(count: int) -> None:
    if count < 2:
        raise InputError(f"a covariance needs at least 2 samples, and this set has {count}")
