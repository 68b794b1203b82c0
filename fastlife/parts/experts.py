"""Kinds of expert. To add one, subclass `Expert` and put it in `KINDS`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from fastlife import ops
from fastlife.config import Config
from fastlife.nn import family, start_at
from fastlife.ops.penalty import wgan_gp
from fastlife.parts.vae import Posterior, reconstruction_error, vae_loss
from fastlife.training import distributed, draws
from fastlife.training.adam import Adam
from fastlife.training.graphs import Losses

CODE = 32  # the length of the vector that tells a generator what to draw
GAN_BETAS, BETAS = (0.0, 0.99), (0.9, 0.999)
Optimise = Callable[..., Adam]  # name, modules, rate, betas
Update = Callable[[Tensor, Tensor], Losses]  # images, their codes


def code(index: int) -> Tensor:
    """[CODE] a shared first entry, then a direction of its own: an axis while they last, then a random one."""
    direction = (
        torch.eye(CODE - 1)[index] if index < CODE - 1 else nn.functional.normalize(torch.randn(CODE - 1), dim=0)
    )
    return torch.cat([torch.ones(1), direction])


def generator_input(noise: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([noise, 4 * codes], 1)  # scaled to be heard beside the noise


def gan_step(
    generator: nn.Module,
    critic: nn.Module,
    optimisers: tuple[Adam, Adam],
    inputs: Tensor,
    real: Tensor,
    condition: Tensor,
    penalty: float,
    backend: str,
) -> Losses:
    """The one WGAN-GP step (eqs. 5.8 and 5.9). One pass of the fake images serves both updates."""
    fake = ops.forward(generator, inputs, backend)
    mix = draws.uniform(len(real) * distributed.world(), real.device)
    loss, fake_gradient = wgan_gp(critic, real, fake, mix, penalty, backend, condition)
    assert fake_gradient is not None
    optimisers[0].minimise(fake, -fake_gradient)
    optimisers[1].minimise(loss)
    return {"critic": loss}


class Expert(nn.Module):
    """Keeps nothing but its place in the teacher: the kind for methods that replay in another way, or not at all."""

    def __init__(self, config: Config, first: "Expert | None") -> None:
        """`first` is the teacher's first expert, unless this is it."""
        super().__init__()
        self.config = config
        self.solver: nn.Sequential | None = None
        self.echo: nn.Module | None = None
        self.translator: nn.Module | None = None

    def start(self, colour: Tensor) -> None:
        """Called before its first task, with the images' mean for each channel."""

    def sampler(self) -> nn.Module | None:
        """From `generator_input` with standard normal noise to images."""
        return None

    def trainer(self, optimise: Optimise, backend: str) -> Update | None:
        return None

    def settle(self, batches: Iterable[tuple[Tensor, Tensor]], backend: str) -> None:
        """Called after training, with images and codes like those that it trained on."""


class GanExpert(Expert):
    def __init__(self, config: Config, first: Expert | None) -> None:
        super().__init__(config, first)
        reader, writer, _ = family(config.network)
        self.generator = writer(config.size, config.channels, config.width, config.expert_latent + CODE)
        self.critic = reader(config.size, config.channels, config.width, CODE)  # projected on the code

    def start(self, colour: Tensor) -> None:
        start_at(self.generator, colour)

    def sampler(self) -> nn.Module:
        return self.generator

    def trainer(self, optimise: Optimise, backend: str) -> Update:
        c = self.config
        both = (
            optimise("generator", [self.generator], c.expert_learning_rate, GAN_BETAS),
            optimise("critic", [self.critic], c.critic_learning_rate, GAN_BETAS),
        )

        def update(real: Tensor, codes: Tensor) -> Losses:
            inputs = generator_input(draws.normal(c.batch, c.expert_latent, real.device), codes)
            return gan_step(self.generator, self.critic, both, inputs, real, codes, c.penalty, backend)

        return update


class VaeExpert(Expert):
    def __init__(self, config: Config, first: Expert | None) -> None:
        super().__init__(config, first)
        reader, writer, _ = family(config.network)
        inputs = config.expert_latent + CODE
        self.generator = writer(config.size, config.channels, config.width, inputs)
        self.encoder = reader(config.size, config.channels, config.width, 2 * config.expert_latent)
        # Noise and code to the latents that the encoder really gives. Training never updates it.
        self.shaper = nn.utils.skip_init(nn.Linear, inputs, inputs, bias=False).requires_grad_(False)
        nn.init.eye_(self.shaper.weight)
        if config.shared_trunk and isinstance(first, VaeExpert):  # section 4.2.1: the first half of each network
            for own, shared in ((self.generator, first.generator), (self.encoder, first.encoder)):
                for i in range(len(own) // 2):
                    own[i] = shared[i].requires_grad_(False)

    def start(self, colour: Tensor) -> None:
        start_at(self.generator, colour)

    def sampler(self) -> nn.Module:
        return nn.Sequential(self.shaper, self.generator)

    def trainer(self, optimise: Optimise, backend: str) -> Update:
        c = self.config
        adam = optimise("vae", [self.encoder, self.generator], c.expert_learning_rate, BETAS)

        def update(real: Tensor, codes: Tensor) -> Losses:
            posterior = Posterior.of(ops.forward(self.encoder, real, backend))
            output = ops.forward(self.generator, generator_input(posterior.sample(), codes), backend)
            loss = vae_loss(reconstruction_error(output, real), posterior.divergence(), c.expert_kl_weight).mean()
            adam.minimise(loss)
            return {"expert": loss}

        return update

    @torch.no_grad()
    def settle(self, batches: Iterable[tuple[Tensor, Tensor]], backend: str) -> None:
        """Below a KL weight of 1 the latents are not standard normal, so fit a mean for each code and a covariance."""
        if self.config.expert_kl_weight >= 1:
            return
        latent = self.config.expert_latent
        rows = [generator_input(Posterior.of(ops.forward(self.encoder, x, backend)).sample(), c) for x, c in batches]
        z, codes = torch.cat(rows).cpu().double().split([latent, CODE], 1)
        means = torch.linalg.solve(codes.T @ codes + 1e-3 * torch.eye(CODE), codes.T @ z)
        spread = torch.linalg.cholesky((z - codes @ means).T.cov().view(latent, latent) + 1e-6 * torch.eye(latent))
        self.shaper.weight[:latent] = torch.cat([spread, means.T], 1)


KINDS: dict[str, type[Expert]] = {"gan": GanExpert, "vae": VaeExpert, "none": Expert}
