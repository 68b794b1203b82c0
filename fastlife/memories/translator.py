"""GMM's component for image-to-image translation (thesis eq. 4.7)."""

import itertools

import torch
from torch import Tensor, nn

from fastlife.nn import Networks
from fastlife.nn.families import conv_encoder
from fastlife.training.vae import Posterior, WeightedDivergence, reconstruction_error

LATENT = 8
KL_WEIGHT = 16.0  # heavier than eq. 4.7's: whatever z carries is missing when the target is unknown


class Translator(nn.Module):
    """p(target | source, z) as an encoder and decoder with skip connections, and q(z | target)."""

    def __init__(self, networks: Networks, width: int) -> None:
        super().__init__()
        w, channels = width, networks.channels
        self.encoder = networks.wrapped(*conv_encoder(networks.size, channels, max(2, w // 2), 2 * LATENT))
        self.downs = nn.ModuleList(
            networks.wrapped(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2))
            for a, b in itertools.pairwise([channels, w, 2 * w, 4 * w])
        )
        self.ups = nn.ModuleList(
            networks.wrapped(nn.ConvTranspose2d(a, b, 4, 2, 1), activation)
            for a, b, activation in [
                (4 * w + LATENT, 2 * w, nn.LeakyReLU(0.2)),
                (4 * w, w, nn.LeakyReLU(0.2)),
                (2 * w, channels, nn.Sigmoid()),
            ]
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, source: Tensor, z: Tensor | None = None) -> Tensor:
        """Without z, the prior's mean."""
        skips = list(itertools.accumulate(self.downs, lambda x, down: down(x), initial=source))
        z = source.new_zeros(len(source), LATENT) if z is None else z
        x = z[:, None, None].expand(-1, *skips[-1].shape[2:], -1).permute(0, 3, 1, 2)
        for up, skip in zip(self.ups, reversed(skips), strict=False):
            x = up(torch.cat([x, skip], 1))
        return x

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        posterior = Posterior.of(self.encoder(target))
        error = reconstruction_error(self(source, posterior.sample()), target)
        return WeightedDivergence(KL_WEIGHT)(error, posterior.divergence()).mean()
