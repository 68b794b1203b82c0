"""GMM's component for image-to-image translation (thesis eq. 4.7)."""

import itertools

import torch
from torch import Tensor, nn

from fastlife import ops
from fastlife.config import Config
from fastlife.nn.networks import conv_reader
from fastlife.parts.vae import Posterior, reconstruction_error, vae_loss

LATENT = 8


class Translator(nn.Module):
    """p(target | source, z) as an encoder and decoder with skip connections, and q(z | target)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        w, channels = config.width, config.channels
        self.encoder = conv_reader(config.size, channels, max(2, w // 2), 2 * LATENT)
        self.downs = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2))
            for a, b in itertools.pairwise([channels, w, 2 * w, 4 * w])
        )
        self.ups = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(a, b, 4, 2, 1), activation)
            for a, b, activation in [
                (4 * w + LATENT, 2 * w, nn.LeakyReLU(0.2)),
                (4 * w, w, nn.LeakyReLU(0.2)),
                (2 * w, channels, nn.Sigmoid()),
            ]
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, source: Tensor, backend: str, z: Tensor | None = None) -> Tensor:
        """Without z, the prior's mean."""
        skips = list(itertools.accumulate(self.downs, lambda x, down: ops.forward(down, x, backend), initial=source))
        z = source.new_zeros(len(source), LATENT) if z is None else z
        x = z[:, None, None].expand(-1, *skips[-1].shape[2:], -1).permute(0, 3, 1, 2)
        for up, skip in zip(self.ups, reversed(skips), strict=False):
            x = ops.forward(up, torch.cat([x, skip], 1), backend)
        return x

    def loss(self, source: Tensor, target: Tensor, backend: str) -> Tensor:
        posterior = Posterior.of(ops.forward(self.encoder, target, backend))
        error = reconstruction_error(self(source, backend, posterior.sample()), target)
        # A heavier KL than eq. 4.7's: whatever z carries is missing when the target is unknown.
        return vae_loss(error, posterior.divergence(), 16.0).mean()
