"""An expert's echo: the student's decoder as it was when the expert last learnt, and where the images' latents lay.

A generator's images look right but vary in too few ways, and a student that rehearses only them loses the
detail of real ones. The echo varies in every direction that the student could encode.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.nn import Network
from fastlife.nn.gaussian import Gaussian, fixed_layer

BREADTH = 2.0  # wider than the real latents, so that their tails are rehearsed too; 1 and 1.6 keep less


class Echo(Network):
    """From standard normal noise, joined to a cluster's mean latent, to an image."""

    def __init__(self, decoder: Network, latent: int) -> None:
        spread = fixed_layer(torch.zeros(latent, 2 * latent))
        super().__init__(nn.Sequential(spread, copy.deepcopy(decoder.layers)), decoder.backend)
        self.requires_grad_(False)

    def fit(self, latents: Tensor, positions: Tensor, means: Tensor, breadth: float) -> None:
        """Fills the rows of `means` at the positions that occur, and fits one covariance about them."""
        present, index = positions.cpu().unique(return_inverse=True)
        gaussian = Gaussian.fit(latents, F.one_hot(index))
        means[present] = gaussian.means.to(means)
        weight = torch.cat([breadth * gaussian.cholesky(), torch.eye(latents.shape[1])], 1)
        self.get_parameter("layers.0.weight").copy_(weight)
