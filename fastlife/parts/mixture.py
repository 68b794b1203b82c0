"""GMM's teacher at test time: every component scores every image in one batched pass (thesis eq. 4.13)."""

from typing import Any

import torch
from torch import Tensor

from fastlife.errors import InputError
from fastlife.ops import ExpertBank
from fastlife.parts.experts import VaeExpert, generator_input
from fastlife.parts.teacher import Solvers, Teacher
from fastlife.parts.vae import Posterior, reconstruction_error, vae_loss


class Mixture:
    def __init__(self, teacher: Teacher, ids: list[int], backend: str) -> None:
        experts: list[Any] = [teacher[expert] for expert in ids]
        if not all(isinstance(expert, VaeExpert) for expert in experts):
            raise InputError("only VAE experts can read images; use method gmm, or ask the student")
        self.teacher, self.ids, self.rare = teacher, ids, teacher.table().rare
        self.encoders = ExpertBank([expert.encoder for expert in experts], backend)
        self.decoders = ExpertBank([expert.generator for expert in experts], backend)
        self.first_modes = torch.tensor([teacher.modes_of(expert)[0] for expert in ids], device=teacher.codes.device)
        labelled = any(mode.label >= 0 for mode in teacher.modes)
        self.solvers = Solvers(teacher, ids, backend) if labelled and all(e.solver for e in experts) else None

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction and the mode from each image's best component."""
        n, rows = len(images), torch.arange(len(images), device=images.device)
        positions = torch.arange(len(self.ids), device=images.device).repeat_interleave(n)
        repeated = images.permute(0, 2, 3, 1).repeat(len(self.ids), 1, 1, 1).permute(0, 3, 1, 2)
        modes = drawn = self.first_modes[positions]
        if self.solvers:
            named = self.solvers.modes(repeated, positions)
            modes = torch.where(named < 0, drawn, named)
            drawn = torch.where(self.rare[modes], drawn, modes)
        posterior = Posterior.of(self.encoders.unchecked(repeated, positions))
        output = self.decoders.unchecked(generator_input(posterior.mean, self.teacher.codes[drawn]), positions)
        error, weight = reconstruction_error(output, repeated), self.teacher.config.expert_kl_weight
        best = vae_loss(error, posterior.divergence(), weight).view(-1, n).argmin(0) * n + rows
        return output[best], modes[best]
