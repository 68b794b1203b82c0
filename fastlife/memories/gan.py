"""A WGAN-GP expert (thesis eqs. 5.8 and 5.9)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fastlife.config import Config, number
from fastlife.memories.contents import Contents
from fastlife.memories.experts import Expert, ExpertSettings
from fastlife.memories.protocol import Memory
from fastlife.nn import Network, Networks
from fastlife.nn.codes import CODE, generator_input
from fastlife.ops.penalty import wgan_gp
from fastlife.replay.batches import Batches
from fastlife.students.augmentation import shifted
from fastlife.training import distributed, draws
from fastlife.training.adam import Adam
from fastlife.training.objective import Losses, Objective
from fastlife.training.spectral import whitened

GAN_BETAS = (0.0, 0.99)


@dataclass(frozen=True)
class GanSettings(ExpertSettings):
    clusters: int = number(30, 1, 1024)
    penalty: float = number(1.0, 0, 1e4)
    critic_learning_rate: float = number(3e-3, 1e-8, 1e6, adjustable=True)
    whitened_critic: bool = False


@dataclass
class Adversaries:
    """The one WGAN-GP update. One pass of the fake images serves both the generator and the critic."""

    critic: Network  # an image's score is its output projected on the image's condition
    settings: GanSettings
    generator_adam: Adam
    critic_adam: Adam

    def update(self, real: Tensor, fake: Tensor, condition: Tensor) -> Losses:
        if self.settings.whitened_critic:  # shifts keep it from learning a small set by heart (Zhao et al., 2020)
            real, fake = shifted(whitened(real)), shifted(whitened(fake.float()))
        mix = draws.uniform(len(real) * distributed.world(), real.device)
        critic, penalty = self.critic, self.settings.penalty
        loss, fake_gradient = wgan_gp(critic.layers, real, fake, mix, penalty, critic.backend, condition)
        assert fake_gradient is not None
        self.generator_adam.minimise(fake, -fake_gradient)
        self.critic_adam.minimise(loss)
        return {"critic": loss}


class GanExpert(Expert):
    Settings: ClassVar[type] = GanSettings
    narrow: ClassVar[bool] = True

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: Memory | None) -> None:
        super().__init__(contents, config, networks, first)
        self.settings = config.of(GanSettings)
        self.critic = networks.critic(self.settings.width, CODE)
        if self.settings.whitened_critic:  # to which a checkerboard would be all that matters
            self.generator.start_smooth()

    @property
    def clusters_per_task(self) -> int:
        """A GAN that is told which cluster to draw learns much faster, and drops no part of the data."""
        return self.settings.clusters if self.settings.conditional else 0

    def objective(self, batches: Batches) -> Objective:
        s = self.settings
        generator_adam = Adam(self, "generator", [self.generator], s.expert_learning_rate, GAN_BETAS)
        critic_adam = Adam(self, "critic", [self.critic], s.critic_learning_rate, GAN_BETAS)
        adversaries = Adversaries(self.critic, s, generator_adam, critic_adam)

        def step(progress: Tensor) -> Losses:
            real, rows = batches()
            codes = batches.table.code_of(rows)
            noise = draws.normal(batches.size, s.expert_latent, real.device)
            return adversaries.update(real, self.generator(generator_input(noise, codes)), codes)

        return Objective(step, [generator_adam, critic_adam], batches)
