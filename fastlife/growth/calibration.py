"""The calibrated Fréchet score: the distance between two sets, less what sampling alone explains."""

import functools
import weakref
from collections.abc import Sequence

import torch

from fastlife.ops import Moments, frechet_distance
from fastlife.ops.frechet import Gaussian

CAUTION = 1.5  # how many times the expected sampling noise is taken off, so that small sets raise no false alarm
FEW, SIMULATIONS = 100, 16  # the halves of fewer images understate the noise, so it is simulated too
_factored: weakref.WeakKeyDictionary[Moments, Gaussian] = weakref.WeakKeyDictionary()


def factored(signature: Moments) -> Gaussian:
    """Each is factored once. A domain that learns more gets a new signature."""
    if signature not in _factored:
        _factored[signature] = Gaussian(signature, "auto")
    return _factored[signature]


def simulated_noise(known: Moments, count: int) -> float:
    """The mean distance from a Gaussian to `count` samples of it."""
    gaussian, generator = factored(known), torch.Generator().manual_seed(0)
    noise = torch.randn(SIMULATIONS, count, gaussian.rank, dtype=torch.float64, generator=generator)
    sets = gaussian.mean + noise @ gaussian.factor.T
    return float(gaussian.distances([Gaussian(rows, "auto") for rows in sets]).mean())


class Sample:
    """The moments of some features, and their sampling noise as measured between the two halves."""

    def __init__(self, first: Moments, second: Moments) -> None:
        self.halves, self.moments = (first, second), first + second

    @functools.cached_property
    def noise(self) -> float:
        return float(frechet_distance(*self.halves)) / 4

    def scores(self, signatures: Sequence[Moments]) -> list[float]:
        distances = factored(self.moments).distances([factored(signature) for signature in signatures])
        return list(map(self.score, signatures, distances.tolist()))

    def score(self, known: Moments, distance: float) -> float:
        """The part of their Fréchet distance that sampling does not explain, in units of the sets' spread.

        The noise in a distance goes as 1/n + 1/m, which is 4/n between halves.
        """
        spread = float(factored(self.moments).trace + factored(known).trace) / 2
        count = self.moments.count
        noise = max(self.noise, simulated_noise(known, count)) if count < FEW else self.noise
        return max(0.0, distance - CAUTION * noise * (1 + count / known.count)) / (spread + 1e-9)
