"""A VAE expert: one component of GMM's mixture (thesis section 4.2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fastlife.config import Config, number
from fastlife.errors import InputError
from fastlife.memories.contents import Contents
from fastlife.memories.experts import Expert, ExpertSettings
from fastlife.memories.protocol import Memory
from fastlife.nn import Network, Networks
from fastlife.nn.codes import CODE, generator_input
from fastlife.nn.gaussian import Gaussian, fixed_layer
from fastlife.nn.network import Function
from fastlife.replay.batches import Batches
from fastlife.replay.table import Batch, Table
from fastlife.training.adam import Adam
from fastlife.training.objective import Losses, Objective
from fastlife.training.vae import Posterior, WeightedDivergence, reconstruction_error


@dataclass(frozen=True)
class VaeSettings(ExpertSettings):
    expert_kl_weight: float = number(0.25, 0, 1e4)
    shared_trunk: bool = False


def negative_elbo(
    encoder: Function, generator: Function, images: Tensor, codes: Tensor, kl_weight: float, sampled: bool = True
) -> tuple[Tensor, Tensor]:
    """[n] the loss, and the reconstructions. Without `sampled`, they are of the posterior's mean."""
    posterior = Posterior.of(encoder(images))
    output = generator(generator_input(posterior.sample() if sampled else posterior.mean, codes))
    return WeightedDivergence(kl_weight)(reconstruction_error(output, images), posterior.divergence()), output


def _share_trunk(own: Network, first: Network) -> None:
    """Section 4.2.1: the first half of each network is the first component's, frozen."""
    if own.users:
        raise InputError("shared_trunk cannot divide your own generator; set shared_trunk to false")
    for index in range(len(own.layers) // 2):
        own.layers[index] = first.layers[index].requires_grad_(False)


class VaeExpert(Expert):
    Settings: ClassVar[type] = VaeSettings

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: Memory | None) -> None:
        super().__init__(contents, config, networks, first)
        self.settings = s = config.of(VaeSettings)
        self.encoder = networks.expert_encoder(s.width, s.expert_latent)
        self.prior = fixed_layer(torch.eye(s.expert_latent + CODE))  # from noise to where the latents really lie
        if s.shared_trunk and isinstance(first, VaeExpert):
            _share_trunk(self.generator, first.generator)
            _share_trunk(self.encoder, first.encoder)

    def sampler(self) -> Network:
        return Network(nn.Sequential(self.prior, self.generator.layers), self.backend)

    def loss(self, images: Tensor, codes: Tensor) -> Tensor:
        return negative_elbo(self.encoder, self.generator, images, codes, self.settings.expert_kl_weight)[0]

    def objective(self, batches: Batches) -> Objective:
        adam = Adam(self, "vae", [self.encoder, self.generator], self.settings.expert_learning_rate)

        def step(progress: Tensor) -> Losses:
            images, rows = batches()
            loss = self.loss(images, batches.table.code_of(rows)).mean()
            adam.minimise(loss)
            return {"expert": loss}

        return Objective(step, [adam], batches)

    def freeze(self, examples: Sequence[Batch], table: Table) -> None:
        """Below a KL weight of 1 the latents are not standard normal, so fit a mean for each code and a covariance."""
        if self.settings.expert_kl_weight >= 1:
            return
        width = self.settings.expert_latent
        inputs = [generator_input(Posterior.of(self.encoder(x)).sample(), table.code_of(rows)) for x, rows in examples]
        latents, codes = torch.cat(inputs).split([width, CODE], 1)
        self.prior.weight[:width] = Gaussian.fit(latents, codes, ridge=1e-3).sampling_matrix()
