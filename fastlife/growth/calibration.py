"""The calibrated Fréchet score: the distance between two sets, less what sampling alone explains."""

import functools

import torch

from fastlife.ops import Moments, frechet_distance
from fastlife.ops.frechet import Gaussian

CAUTION = 1.5  # how many times the expected sampling noise is taken off, so that small sets raise no false alarm
FEW, SIMULATIONS = 100, 16  # the halves of fewer images understate the noise, so it is simulated too


def simulated_noise(known: Moments, count: int) -> float:
    """The mean distance from a Gaussian to `count` samples of it."""
    gaussian, generator = Gaussian(known, "auto"), torch.Generator().manual_seed(0)
    noise = torch.randn(SIMULATIONS, count, gaussian.factor.shape[1], dtype=torch.float64, generator=generator)
    sets = gaussian.mean + noise @ gaussian.factor.T
    return sum(float(gaussian.distance(Gaussian(rows, "auto"))) for rows in sets) / SIMULATIONS


class Sample:
    """The moments of some features, and their sampling noise as measured between the two halves."""

    def __init__(self, first: Moments, second: Moments) -> None:
        self.halves, self.moments = (first, second), first + second

    @functools.cached_property
    def noise(self) -> float:
        return float(frechet_distance(*self.halves)) / 4

    def score(self, known: Moments, distance: float) -> float:
        """The part of their Fréchet distance that sampling does not explain, in units of the sets' spread.

        The noise in a distance goes as 1/n + 1/m, which is 4/n between halves.
        """
        spread = float(self.moments.covariance.trace() + known.covariance.trace()) / 2
        count = self.moments.count
        noise = max(self.noise, simulated_noise(known, count)) if count < FEW else self.noise
        return max(0.0, distance - CAUTION * noise * (1 + count / known.count)) / (spread + 1e-9)
