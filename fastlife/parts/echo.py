"""An expert's echo: the student's decoder as it was when the expert last learnt, and where the images' latents lay.

A generator's images look right but vary in too few ways, and a student that rehearses only them loses the
detail of real ones. The echo varies in every direction that the student could encode.
"""

import copy

import torch
from torch import Tensor, nn

BREADTH = 2.0  # wider than the real latents, so that their tails are rehearsed too; 1 and 1.6 keep less


class Echo(nn.Sequential):
    """From standard normal noise, joined to a mode's mean latent, to an image."""

    def __init__(self, decoder: nn.Sequential, latent: int) -> None:
        super().__init__(nn.utils.skip_init(nn.Linear, 2 * latent, latent, bias=False), copy.deepcopy(decoder))
        self.requires_grad_(False)

    def fit(self, latents: Tensor, modes: Tensor, means: Tensor) -> None:
        """Fills the rows of `means` for the modes that occur, and fits one covariance about them."""
        z, width = latents.cpu().double(), latents.shape[1]
        present, rows = modes.cpu().unique(return_inverse=True)
        centres = z.new_zeros(len(present), width).index_add_(0, rows, z) / rows.bincount()[:, None]
        means[present] = centres.to(means)
        spread = torch.linalg.cholesky((z - centres[rows]).T.cov().view(width, width) + 1e-6 * torch.eye(width))
        self.get_parameter("0.weight").copy_(torch.cat([BREADTH * spread, torch.eye(width)], 1))
