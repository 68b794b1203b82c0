"""The Fréchet distance between Gaussians (thesis eq. 5.4), with no matrix square root.

With covariances A = P P^T and B = Q Q^T, the trace of (A B)^(1/2) is the sum of the singular values of P^T Q.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from fastlife.errors import InputError
from fastlife.ops.moments import Moments, kernels_for, mean_of, require_two, rows_of, scatter_about

Features = Tensor | ArrayLike | Moments
EPSILON = torch.finfo(torch.float64).eps
TOLERANCE = 1e-7  # of the two traces
BATCH_VALUES = 2**21  # in the matrices whose eigenvalues are found together


class Gaussian:
    """A set's mean, and a factor [d, rank] of its covariance."""

    def __init__(self, features: Features, backend: str) -> None:
        if isinstance(features, Moments):
            self.mean, self.kernels = features.mean, kernels_for(features.mean, backend)
            self.factor = _factor(features.covariance)
        else:
            x = rows_of(features)
            require_two(len(x))
            self.kernels = kernels_for(x, backend)
            if len(x) > x.shape[1]:
                self.mean = mean_of(x)
                self.factor = _factor(scatter_about(x, self.mean, backend).div_(len(x) - 1))
            else:  # the centred rows are a factor already
                rows, scale = self.kernels.empty(x, x.shape, torch.float64).copy_(x), 1 / math.sqrt(len(x) - 1)
                self.mean = mean_of(rows)
                self.factor = torch.add(self.mean * -scale, rows, alpha=scale, out=rows).T
        self.rank = self.factor.shape[1]
        self.trace = _sum_of_squares(self.factor)

    @cached_property
    def spectrum(self) -> Tensor:
        """[d] the covariance's eigenvalues' square roots, largest first."""
        roots = self.kernels.eigenvalues(self.kernels.gram(self.factor)[None])[0].clamp(min=0).sqrt().flip(0)
        return F.pad(roots, (0, len(self.mean) - len(roots)))

    def require_like(self, other: "Gaussian") -> None:
        if self.mean.shape != other.mean.shape or self.mean.device != other.mean.device:
            one, two = (f"{len(g.mean)} features on {g.mean.device}" for g in (self, other))
            raise InputError(f"one set has {one} and the other {two}; use one extractor and device for both")

    def distances(self, others: Sequence["Gaussian"]) -> Tensor:
        """[len(others)]. The small eigenproblems of one size are solved together, each on its own thread."""
        found = [self.mean[:0]]
        for rank, alike in itertools.groupby(others, lambda other: min(self.rank, other.rank)):
            group, count = list(alike), max(1, BATCH_VALUES // max(1, rank * self.rank))
            found += (self._distances(group[start : start + count]) for start in range(0, len(group), count))
        return torch.cat(found)

    def _distances(self, others: Sequence["Gaussian"]) -> Tensor:
        products = []
        for other in others:
            self.require_like(other)
            narrow, wide = sorted((self, other), key=lambda own: own.rank)
            products.append(self.kernels.gram(wide.factor, narrow.factor))
        gaps = (torch.stack([other.mean for other in others]) - self.mean).square().sum(1)
        traces = torch.stack([other.trace for other in others]) + self.trace
        return (gaps + traces - 2 * _nuclear_norms(products, TOLERANCE * traces, self.kernels)).clamp(min=0)


def _sum_of_squares(factor: Tensor) -> Tensor:
    values = (factor if factor.is_contiguous() else factor.T).reshape(-1)
    return values @ values


def _factor(covariance: Tensor) -> Tensor:
    """Cholesky where that exists once constant features are set aside, else the eigenvectors that matter."""
    constant = covariance.diagonal() == 0
    covariance.diagonal().add_(constant)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed:
        factor.diagonal().mul_(~constant)
        return factor[:, ~constant] if constant.any() and not constant.all() else factor
    covariance.diagonal().mul_(~constant)
    values, vectors = torch.linalg.eigh(covariance)
    keep = values > 4 * EPSILON * values[-1]
    return vectors[:, keep] * values[keep].sqrt()


def _nuclear_norms(matrices: list[Tensor], tolerances: Tensor, kernels: ModuleType) -> Tensor:
    """The sum of the singular values of each of some tall matrices of one width.

    The eigenvalues of its Gram matrix are several times quicker to find, but squaring blurs the small ones.
    They are used when the blur cannot add up to the tolerance.
    """
    grams = [kernels.gram(matrix) for matrix in matrices]
    squares = kernels.eigenvalues(torch.stack(grams) if len(grams) > 1 else grams[0][None])
    blur = 2 * EPSILON * squares[:, -1:]
    doubts = ((squares + blur).clamp(min=0).sqrt() - (squares - blur).clamp(min=0).sqrt()).sum(1)
    norms = squares.clamp(min=0).sqrt().sum(1)
    for i in (doubts > tolerances).nonzero()[:, 0].tolist():
        norms[i] = torch.linalg.svdvals(matrices[i], driver="gesvd" if norms.is_cuda else None).sum()
    return norms


def frechet_distance(x: Features, y: Features, backend: str = "auto") -> Tensor:
    """The squared Fréchet distance, as in FID, between features [n, d] and [m, d] or their `Moments`."""
    return Gaussian(x, backend).distances([Gaussian(y, backend)])[0]


class FrechetIndex:
    """Known sets, each factored once, to compare new sets with."""

    def __init__(self, backend: str = "auto") -> None:
        self._backend = backend
        self._sets: list[Gaussian] = []

    def __len__(self) -> int:
        return len(self._sets)

    def add(self, x: Features) -> int:
        """Returns the set's position."""
        self._sets.append(self._read(x))
        return len(self) - 1

    def _read(self, x: Features) -> Gaussian:
        gaussian = Gaussian(x, self._backend)
        gaussian.factor = gaussian.factor.contiguous()  # it is read many times, and this order is quickest
        if self._sets:
            gaussian.require_like(self._sets[0])
        return gaussian

    def distances(self, y: Features) -> Tensor:
        """[K] float64."""
        return self._read(y).distances(self._sets)

    def nearest(self, y: Features) -> tuple[int, float]:
        """The position and distance of the nearest set, exactly.

        Aligning two covariances' eigenvectors can only lower their distance. That bound needs the spectra
        alone, and rules out most sets.
        """
        if not self._sets:
            raise InputError("the index is empty; add a set first")
        query = self._read(y)
        bounds = [
            float(
                (known.mean - query.mean).square().sum()
                + (known.spectrum - query.spectrum).square().sum()
                - 100 * TOLERANCE * (known.trace + query.trace)  # the spectra's own rounding
            )
            for known in self._sets
        ]
        best = (math.inf, -1)
        waiting = sorted(range(len(self)), key=bounds.__getitem__)
        batch = waiting[:1]
        while batch:
            distances = query.distances([self._sets[position] for position in batch]).tolist()
            best = min(best, *zip(distances, batch, strict=True))
            waiting = [position for position in waiting[len(batch) :] if bounds[position] <= best[0]]
            batch = waiting[: 2 * torch.get_num_threads()]
        return best[1], best[0]
