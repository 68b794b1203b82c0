"""The baseline of a whole step: D-TS in stock PyTorch."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.learner import Learner
from fastlife.memories.gan import GAN_BETAS
from fastlife.nn.codes import generator_input
from fastlife.replay.batches import split
from fastlife.replay.sources import WINDOWS
from fastlife.speed import stock
from fastlife.training.adam import BETAS
from fastlife.training.graphs import in_parallel
from fastlife.training.objective import Losses
from fastlife.training.vae import Posterior


class TrainingStep:
    """On copies of a learner's networks: critic, generator, replay, student, Adam and weight averaging.

    It has each saving of fastlife's that needs no kernel. One backward pass of the fake images serves both the critic
    and the generator. On a GPU, the teacher and the student run on parallel streams. Of many experts, it replays a few.
    """

    def __init__(self, learner: Learner, pixels: Tensor, new: int, layout: torch.memory_format, compiled: bool) -> None:
        """`new` of the student's images are real."""
        self.config, self.pixels, self.new, self.layout = SimpleNamespace(**learner.config.flat()), pixels, new, layout
        *frozen, expert = learner.state.memories.modules.values()
        self.expert, self.student = (stock.in_layout(own, layout) for own in (expert, learner.state.modules["student"]))
        self._prepare_replay(
            [stock.in_layout(old, layout) for old in frozen[: WINDOWS if len(frozen) > 2 * WINDOWS else None]]
        )
        c, student = self.config, self.student
        self.parts = {
            "teacher": ([self.expert.generator, self.expert.critic], c.expert_learning_rate, GAN_BETAS),
            "student": ([student.encoder, student.decoder, student.expert_head], c.learning_rate, BETAS),
        }
        self.weights, self.averages, self.adams = {}, {}, {}
        for name, (networks, rate, betas) in self.parts.items():
            self.weights[name] = [p for network in networks for p in network.parameters()]
            self.averages[name] = [p.detach().clone() for p in self.weights[name]]
            self.adams[name] = torch.optim.Adam(self.weights[name], rate, betas, fused=True, capturable=pixels.is_cuda)
        functions: list[Callable[..., Tensor]] = [self._student_loss, self._critic_loss, self._fake, self._replay]
        self.student_loss, self.critic_loss, self.fake, self.replay = (
            torch.compile(function, dynamic=False) if compiled else function for function in functions
        )

    def _prepare_replay(self, frozen: list[Any]) -> None:
        self.frozen = [old.contents.echo.layers for old in frozen] + [old.generator.layers for old in frozen]
        self.counts = split(self.config.student_batch - self.new, self.config.echo)
        self.shares = [[len(part) for part in torch.arange(count).tensor_split(len(frozen))] for count in self.counts]
        owners = torch.tensor([len(frozen), *range(len(frozen)), *range(len(frozen))])
        sizes = torch.tensor([self.new, *self.shares[0], *self.shares[1]])
        self.experts = owners.repeat_interleave(sizes).to(self.pixels.device)

    def _real(self, count: int) -> Tensor:
        rows = torch.randint(len(self.pixels), (count,), device=self.pixels.device)
        return (self.pixels.index_select(0, rows).permute(0, 3, 1, 2) / 255).contiguous(memory_format=self.layout)

    def _codes(self, count: int) -> Tensor:
        return self.expert.contents.codes[-1].expand(count, -1)

    def _noise(self, count: int, width: int) -> Tensor:
        return torch.randn(count, width, device=self.pixels.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, self.pixels.is_cuda, cache_enabled=False)

    def _fake(self, noise: Tensor, codes: Tensor) -> Tensor:
        return self.expert.generator.layers(generator_input(noise, codes)).float()

    def _critic_loss(self, real: Tensor, fake: Tensor, codes: Tensor, mix: Tensor) -> Tensor:
        def score(images: Tensor) -> Tensor:
            return (self.expert.critic.layers(images).view(-1, *codes.shape) * codes).sum(2).flatten()

        return stock.critic_loss(score, real, fake, mix, self.config.penalty)

    def _replay(self, real: Tensor, latents: Tensor, inputs: Tensor) -> Tensor:
        groups = zip(self.frozen, latents.split(self.shares[0]) + inputs.split(self.shares[1]), strict=True)
        return torch.cat([real, *(generator(rows).float() for generator, rows in groups)])

    def _student_loss(self, images: Tensor, experts: Tensor, noise: Tensor) -> Tensor:
        s = self.student
        mean, log_variance = Posterior.of(s.encoder.layers(images).float())
        z = mean + (0.5 * log_variance).exp() * noise
        divergence = 0.5 * ((mean - s.centres[experts]).square() + log_variance.exp() - 1 - log_variance).sum()
        error = F.mse_loss(s.decoder.layers(z).float(), images, reduction="sum")
        guessing = F.cross_entropy(s.expert_head.layers(z), experts)
        return (error + self.config.kl_weight * divergence) / len(images) + guessing

    def teacher_backward(self, real: Tensor, codes: Tensor, noise: Tensor, mix: Tensor) -> Tensor:
        self.adams["teacher"].zero_grad()
        with self._autocast():
            fake = self.fake(noise, codes)
            seen = fake.detach().requires_grad_()
            loss = self.critic_loss(real, seen, codes, mix)
        loss.backward(inputs=[seen, *self.expert.critic.parameters()])
        assert seen.grad is not None
        fake.backward(-seen.grad)
        return loss.detach()

    def student_backward(self, images: Tensor, experts: Tensor, noise: Tensor) -> Tensor:
        self.adams["student"].zero_grad()
        with self._autocast():
            loss = self.student_loss(images, experts, noise)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def _update(self, name: str) -> None:
        self.adams[name].step()
        torch._foreach_lerp_(self.averages[name], self.weights[name], 0.01)

    def _teacher_step(self) -> Losses:
        n, mix = self.config.batch, torch.rand(self.config.batch, device=self.pixels.device)
        loss = self.teacher_backward(self._real(n), self._codes(n), self._noise(n, self.config.expert_latent), mix)
        self._update("teacher")
        return {"critic": loss}

    def _student_step(self) -> Losses:
        c, (echoed, replayed) = self.config, self.counts
        with torch.no_grad(), self._autocast():
            inputs = generator_input(self._noise(replayed, c.expert_latent), self._codes(replayed))
            images = self.replay(self._real(self.new), self._noise(echoed, 2 * c.latent), inputs)
        loss = self.student_backward(images, self.experts, self._noise(len(images), c.latent))
        self._update("student")
        return {"student": loss}

    def __call__(self) -> Losses:
        return in_parallel(self.pixels.device, self._teacher_step, self._student_step)
