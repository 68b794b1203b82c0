"""The Gaussian that fits some latents, in the forms that samplers need."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastlife.nn.growing import pad_to


class Gaussian(NamedTuple):
    """Its mean is a linear function of a condition."""

    means: Tensor  # [conditions, width]
    covariance: Tensor

    @classmethod
    def fit(cls, latents: Tensor, conditions: Tensor | None = None, ridge: float = 0.0) -> "Gaussian":
        """By least squares, in float64 on the CPU. Without `conditions` [n, conditions] there is one mean."""
        z = latents.cpu().double()
        x = z.new_ones(len(z), 1) if conditions is None else conditions.cpu().double()
        means = torch.linalg.solve(x.T @ x + ridge * torch.eye(x.shape[1]), x.T @ z)
        residuals = z - x @ means
        return cls(means, residuals.T @ residuals / len(z))

    def cholesky(self) -> Tensor:
        return torch.linalg.cholesky(self.covariance + 1e-6 * torch.eye(len(self.covariance)))

    def sampling_matrix(self) -> Tensor:
        """From standard normal noise, joined to a condition, to a sample."""
        return torch.cat([self.cholesky(), self.means.T], 1)

    def low_rank(self, rank: int) -> tuple[Tensor, Tensor]:
        """A factor [width, rank] for the main directions, and [width] the deviations that those leave over."""
        values, vectors = torch.linalg.eigh(self.covariance)
        factor = pad_to((vectors * values.clamp(min=0).sqrt())[:, -rank:], (len(values), rank))
        noise = (self.covariance.diagonal() - factor.square().sum(1)).clamp(min=0).sqrt()
        return factor.float(), noise.float()


def fixed_layer(weight: Tensor) -> nn.Linear:
    """A linear map that training never updates."""
    layer = nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer
