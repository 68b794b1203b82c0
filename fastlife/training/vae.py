"""The one VAE loss, and the small pieces around it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.training import draws
from fastlife.training.spectral import spectral_loss

GAMMA, CAPACITY = 4.0, (0.5, 25.0)
TEMPERATURE = 0.5


class Posterior(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    @classmethod
    def of(cls, output: Tensor) -> "Posterior":
        mean, log_variance = output.chunk(2, 1)
        return cls(mean, log_variance.clamp(max=10))  # the clamp keeps an early overshoot finite

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, (0.5 * self.log_variance).exp(), draws.normal_like(self.mean))

    def divergence(self, prior_mean: Tensor | None = None) -> Tensor:
        """[n] KL to N(prior_mean, I)."""
        gap = self.mean if prior_mean is None else self.mean - prior_mean
        return 0.5 * torch.addcmul(self.log_variance.expm1() - self.log_variance, gap, gap).sum(1)


def reconstruction_error(output: Tensor, images: Tensor, likelihood: str = "gaussian") -> Tensor:
    """[n], summed over each image's values."""
    if likelihood == "spectral":
        return spectral_loss(output, images)
    # In memory order, or the gradient would come back in another layout.
    output, images = (x.permute(0, 2, 3, 1).flatten(1) for x in (output, images))
    if likelihood == "gaussian":
        return F.mse_loss(output, images, reduction="none").sum(1)
    output = output.clamp(1e-6, 1 - 1e-6)
    return -torch.lerp((-output).log1p(), output.log(), images).sum(1)


@dataclass
class WeightedDivergence:
    """[n] the negative ELBO, from the reconstruction error and the KL."""

    weight: float

    def __call__(self, error: Tensor, divergence: Tensor, progress: Tensor | None = None) -> Tensor:
        return torch.add(error, divergence, alpha=self.weight)


class RisingCapacity:
    """The disentangling loss: the KL is drawn to a capacity that rises over the task (eqs. 3.20 and 5.18)."""

    def __call__(self, error: Tensor, divergence: Tensor, progress: Tensor | None = None) -> Tensor:
        assert progress is not None
        first, last = CAPACITY
        return error + GAMMA * (divergence - first - (last - first) * progress).abs()


def gumbel(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A relaxed one-hot sample (eq. 5.11), and [n] the KL from the uniform prior, up to a constant."""
    log_p = logits.log_softmax(1)
    noise = -(-draws.uniform_like(logits).clamp(1e-10, 1 - 1e-7).log()).log()
    return ((log_p + noise) / TEMPERATURE).softmax(1), (log_p.exp() * log_p).sum(1)
