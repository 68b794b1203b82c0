"""GMM's teacher at test time: every component scores every image in one batched pass (thesis eq. 4.13)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastlife.errors import InputError
from fastlife.memories.protocol import Memory
from fastlife.memories.solvers import Solvers
from fastlife.memories.vae import VaeExpert, negative_elbo
from fastlife.nn import bank
from fastlife.replay.table import Batch, Table


class Mixture:
    def __init__(self, memories: Sequence[Memory], table: Table) -> None:
        experts = [memory for memory in memories if isinstance(memory, VaeExpert)]
        if len(experts) < len(memories):
            raise InputError("only VAE experts can read images; use method gmm, or ask the student")
        self.table, self.rare = table, table.rare.to(table.device)
        self.kl_weight = experts[0].settings.expert_kl_weight
        self.encoders = bank([expert.encoder for expert in experts])
        self.generators = bank([expert.generator for expert in experts])
        first_rows = [((table.expert == expert.contents.id) & ~table.rare).nonzero()[0] for expert in experts]
        self.first_rows = torch.cat(first_rows).to(table.device)
        self.solvers = Solvers.of([expert.contents for expert in experts], table) if table.labelled.any() else None

    def __call__(self, images: Tensor) -> Batch:
        """The reconstruction and the cluster from each image's best component."""
        n, components, device = len(images), len(self.encoders), images.device
        positions = torch.arange(components, device=device).repeat_interleave(n)
        repeated = images.permute(0, 2, 3, 1).repeat(components, 1, 1, 1).permute(0, 3, 1, 2)
        first = self.first_rows[positions]
        rows = self.solvers.rows(repeated, positions, first) if self.solvers else first
        loss, output = negative_elbo(
            lambda x: self.encoders.unchecked(x, positions),
            lambda z: self.generators.unchecked(z, positions),
            repeated,
            self.table.code_of(torch.where(self.rare[rows], first, rows)),
            self.kl_weight,
            sampled=False,
        )
        best = loss.view(components, n).argmin(0) * n + torch.arange(n, device=device)
        return Batch(output[best], rows[best])
