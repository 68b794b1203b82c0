"""The baselines: the same networks and maths in the fastest ways that stock PyTorch offers."""

import copy
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.learner import Learner
from fastlife.memories.gan import GAN_BETAS
from fastlife.nn.codes import generator_input
from fastlife.replay.batches import split
from fastlife.speed.timing import Work
from fastlife.training.adam import BETAS

LAYOUTS = {"eager": torch.contiguous_format, "channels-last": torch.channels_last}


def in_layout(module: nn.Module, layout: torch.memory_format) -> Any:
    return copy.deepcopy(module).to(memory_format=layout)


def critic_loss(score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, mix: Tensor, weight: float) -> Tensor:
    """Real and fake share one pass. The mixed images have their own, so the double backward covers them alone."""
    mixed = torch.lerp(fake.detach(), real, mix.view(-1, 1, 1, 1)).requires_grad_()
    (g,) = torch.autograd.grad(score(mixed).sum(), mixed, create_graph=True)
    real_score, fake_score = score(torch.cat([real, fake])).chunk(2)
    return (
        fake_score.mean()
        - real_score.mean()
        + weight * (torch.linalg.vector_norm(g, dim=(1, 2, 3)) - 1).square().mean()
    )


def loop_forward(generators: Sequence[nn.Module], z: Tensor, expert: Tensor) -> Work:
    """The grouping is worked out beforehand, and the result is left sorted by expert: both favour this baseline."""
    groups = [(generator, z[expert == e]) for e, generator in enumerate(generators) if (expert == e).any()]
    return torch.no_grad()(lambda: torch.cat([generator(rows) for generator, rows in groups]))


def stacked(generators: Sequence[nn.Module]) -> Callable[[Tensor], Tensor]:
    """From [experts, n, latent] to [experts, n, C, H, W] by vmap."""
    weights, _ = torch.func.stack_module_state(list(generators))
    weights = {name: tensor.detach() for name, tensor in weights.items()}
    run = torch.vmap(lambda own, rows: torch.func.functional_call(generators[0], own, rows))
    return lambda z: run(weights, z)


def vmap_forward(generators: Sequence[nn.Module], z: Tensor, expert: Tensor) -> Work:
    """Ragged groups are padded beforehand."""
    padded = nn.utils.rnn.pad_sequence([z[expert == e] for e in range(len(generators))], batch_first=True)
    run = stacked(generators)
    return torch.no_grad()(lambda: run(padded))


def small_svd_distance(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    """Between two results of `centred`."""
    overlap = torch.linalg.svdvals(a[1] @ b[1].T).sum()
    return (a[0] - b[0]).square().sum() + a[1].square().sum() + b[1].square().sum() - 2 * overlap


def centred(features: Tensor) -> tuple[Tensor, Tensor]:
    x = features.double()
    return x.mean(0), (x - x.mean(0)) / (len(x) - 1) ** 0.5


def eigenvalue_distance(x: Tensor, y: Tensor) -> Tensor:
    """The usual way in PyTorch, and torchmetrics's: two covariances, then the eigenvalues of their product."""
    x, y = x.double(), y.double()
    a, b = x.T.cov(), y.T.cov()
    return (
        (x.mean(0) - y.mean(0)).square().sum()
        + a.trace()
        + b.trace()
        - 2 * torch.linalg.eigvals(a @ b).sqrt().real.sum()
    )


class TrainingStep:
    """D-TS's step on copies of a learner's networks: critic, generator, replay, student, Adam and weight averaging.

    As in fastlife, one backward pass of the fake images serves both the critic and the generator. With `compiled`,
    all is compiled but the penalty, whose double backward torch.compile refuses.
    """

    def __init__(self, learner: Learner, pixels: Tensor, new: int, layout: torch.memory_format, compiled: bool) -> None:
        self.config, self.pixels, self.new, self.layout = SimpleNamespace(**learner.config.flat()), pixels, new, layout
        *frozen, expert = (in_layout(memory, layout) for memory in learner.state.memories.modules.values())
        self.generator, self.critic = expert.generator.layers, expert.critic.layers
        self.student = in_layout(learner.state.modules["student"], layout)
        self.frozen = [old.contents.echo.layers for old in frozen]
        self.frozen += [old.generator.layers.requires_grad_(False) for old in frozen]
        device, c = pixels.device, self.config
        self.code = expert.contents.codes[-1]
        self.counts = split(c.student_batch - new, c.echo)
        self.shares = [[len(part) for part in torch.arange(count).tensor_split(len(frozen))] for count in self.counts]
        owners = torch.tensor([len(frozen), *range(len(frozen)), *range(len(frozen))])
        self.experts = owners.repeat_interleave(torch.tensor([new, *self.shares[0], *self.shares[1]])).to(device)
        groups = [
            {
                "params": [*self.generator.parameters(), *self.critic.parameters()],
                "lr": c.expert_learning_rate,
                "betas": GAN_BETAS,
            },
            {"params": list(self.student.parameters()), "lr": c.learning_rate, "betas": BETAS},
        ]
        self.adam = torch.optim.Adam(groups, fused=True, capturable=device.type == "cuda")
        self.weights: list[Tensor] = [p for group in self.adam.param_groups for p in group["params"]]
        self.averages = [p.detach().clone() for p in self.weights]
        parts: list[Callable[..., Tensor]] = [self._student_loss, self._fake, self._replay]
        self.student_loss, self.fake, self.replay = (torch.compile(f, dynamic=False) if compiled else f for f in parts)

    def _real(self, count: int) -> Tensor:
        rows = torch.randint(len(self.pixels), (count,), device=self.pixels.device)
        return (self.pixels.index_select(0, rows).permute(0, 3, 1, 2) / 255).contiguous(memory_format=self.layout)

    def _inputs(self, count: int) -> Tensor:
        return generator_input(
            torch.randn(count, self.config.expert_latent, device=self.code.device), self.code.expand(count, -1)
        )

    def _fake(self, inputs: Tensor) -> Tensor:
        return self.generator(inputs).float()

    def _replay(self, real: Tensor, latents: Tensor, inputs: Tensor) -> Tensor:
        groups = zip(self.frozen, latents.split(self.shares[0]) + inputs.split(self.shares[1]), strict=True)
        return torch.cat([real, *(generator(rows).float() for generator, rows in groups)])

    def _student_loss(self, images: Tensor) -> Tensor:
        s = self.student
        mean, log_variance = s.encoder.layers(images).float().chunk(2, 1)
        z = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
        divergence = 0.5 * ((mean - s.centres[self.experts]).square() + log_variance.exp() - 1 - log_variance).sum()
        error = F.mse_loss(s.decoder.layers(z).float(), images, reduction="sum")
        return (error + self.config.kl_weight * divergence) / len(images) + F.cross_entropy(
            s.expert_head.layers(z), self.experts
        )

    def __call__(self) -> dict[str, Tensor]:
        c, cuda = self.config, self.pixels.is_cuda
        self.adam.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cuda, cache_enabled=False):
            fake = self.fake(self._inputs(c.batch))
            seen = fake.detach().requires_grad_()
            mix = torch.rand(c.batch, device=fake.device)
            critic = critic_loss(
                lambda x: (self.critic(x) * self.code).sum(1), self._real(c.batch), seen, mix, c.penalty
            )
            latents = torch.randn(self.counts[0], 2 * c.latent, device=fake.device)
            student = self.student_loss(self.replay(self._real(self.new), latents, self._inputs(self.counts[1])))
        critic.backward(inputs=[seen, *self.critic.parameters()])
        assert seen.grad is not None
        torch.autograd.backward([fake, student], [-seen.grad, None])
        self.adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.weights, 0.01)
        return {"critic": critic.detach(), "student": student.detach()}
