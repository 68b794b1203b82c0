"""The Fréchet distance between Gaussians (thesis eq. 5.4), with no matrix square root.

With covariances A = P P^T and B = Q Q^T, the trace of (A B)^(1/2) is the sum of the singular values of P^T Q.
"""

import math
from functools import cached_property
from types import ModuleType

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from fastlife.errors import InputError
from fastlife.ops.moments import Moments, kernels_for, require_two, rows_and_mean

Features = Tensor | ArrayLike | Moments
EPSILON = torch.finfo(torch.float64).eps
TOLERANCE = 1e-7  # of the two traces


class Gaussian:
    """A set's mean, and a factor [d, rank] of its covariance."""

    def __init__(self, features: Features, backend: str) -> None:
        if isinstance(features, Moments):
            self.mean, self.kernels = features.mean, kernels_for(features.mean, backend)
            self.factor = _factor(features.covariance)
        else:
            x, self.mean = rows_and_mean(features)
            require_two(len(x))
            self.kernels = kernels_for(x, backend)
            if len(x) > x.shape[1]:
                self.factor = _factor(self.kernels.gram(x, shift=self.mean).div_(len(x) - 1))
            else:  # the centred rows are a factor already
                self.factor = x.to(torch.float64, copy=True).sub_(self.mean).div_(math.sqrt(len(x) - 1)).T
        self.trace = torch.linalg.vector_norm(self.factor).square()

    @cached_property
    def spectrum(self) -> Tensor:
        """[d] the covariance's eigenvalues' square roots, largest first."""
        roots = torch.linalg.eigvalsh(self.kernels.gram(self.factor)).clamp(min=0).sqrt().flip(0)
        return F.pad(roots, (0, len(self.mean) - len(roots)))

    def require_like(self, other: "Gaussian") -> None:
        if self.mean.shape != other.mean.shape or self.mean.device != other.mean.device:
            one, two = (f"{len(g.mean)} features on {g.mean.device}" for g in (self, other))
            raise InputError(f"one set has {one} and the other {two}; use one extractor and device for both")

    def distance(self, other: "Gaussian") -> Tensor:
        self.require_like(other)
        narrow, wide = sorted((self.factor, other.factor), key=lambda factor: factor.shape[1])
        traces = self.trace + other.trace
        overlap = _nuclear_norm(self.kernels.gram(wide, narrow), TOLERANCE * traces, self.kernels)
        return ((self.mean - other.mean).square().sum() + traces - 2 * overlap).clamp(min=0)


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


def _nuclear_norm(matrix: Tensor, tolerance: Tensor, kernels: ModuleType) -> Tensor:
    """The sum of the singular values of a tall matrix.

    The eigenvalues of its Gram matrix are several times quicker to find, but squaring blurs the small ones.
    They are used when the blur cannot add up to `tolerance`.
    """
    squares = torch.linalg.eigvalsh(kernels.gram(matrix))
    blur = 2 * EPSILON * squares[-1]
    if ((squares + blur).clamp(min=0).sqrt() - (squares - blur).clamp(min=0).sqrt()).sum() <= tolerance:
        return squares.clamp(min=0).sqrt().sum()
    return torch.linalg.svdvals(matrix, driver="gesvd" if matrix.is_cuda else None).sum()


def frechet_distance(x: Features, y: Features, backend: str = "auto") -> Tensor:
    """The squared Fréchet distance, as in FID, between features [n, d] and [m, d] or their `Moments`."""
    return Gaussian(x, backend).distance(Gaussian(y, backend))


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
        query = self._read(y)
        return torch.stack([known.distance(query) for known in self._sets]) if self._sets else query.mean[:0]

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
        for position in sorted(range(len(self)), key=bounds.__getitem__):
            if bounds[position] > best[0]:
                break
            best = min(best, (float(self._sets[position].distance(query)), position))
        return best[1], best[0]
