"""What all experts share. An expert is a memory with a generator of its own; together they are the papers' teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastlife.config import Config, number
from fastlife.memories.contents import Contents
from fastlife.memories.protocol import Memory
from fastlife.memories.solvers import Solvers
from fastlife.nn import Network, Networks, bank
from fastlife.nn.codes import CODE, generator_input
from fastlife.replay.sources import Generated, Source, WeightedRows
from fastlife.replay.table import Batch, Table
from fastlife.students import Student
from fastlife.training import draws
from fastlife.training.adam import Trainable


@dataclass(frozen=True)
class ExpertSettings:
    width: int = number(32, 2, 512)
    expert_latent: int = number(64, 1, 1024)
    expert_learning_rate: float = number(1e-3, 1e-8, 1e6, adjustable=True)
    conditional: bool = True
    solvers: bool = False
    echo: float = number(0.75, 0, 1)


def positions_of(memories: Sequence[Memory], table: Table) -> Tensor:
    """For each row, its memory's position among these. The rows of others get any."""
    ids = torch.tensor([memory.contents.id for memory in memories])
    return torch.searchsorted(ids, table.expert).clamp(max=len(ids) - 1).to(table.device)


def generated(
    networks: Sequence[Network],
    positions: Tensor,
    weights: Tensor,
    noise: int,
    inputs: Callable[[Tensor, Tensor], Tensor],
) -> Generated:
    """Rows by weight, each drawn by its network from inputs(standard normal noise [n, noise], rows)."""
    device = positions.device
    draw_rows = WeightedRows(weights, len(networks), device)

    def latents(count: int) -> tuple[Tensor, Tensor]:
        rows = draw_rows(count)
        return inputs(draws.normal(count, noise, device), rows), rows

    width = inputs(torch.zeros(1, noise, device=device), positions[:1] * 0).shape[1]
    return Generated(bank(networks), positions, latents, width)


@dataclass
class Relabelled:
    """A generator that is not conditional ignores the label, so its solver names what it drew."""

    source: Generated
    solvers: Solvers

    @property
    def capturable(self) -> bool:
        return self.source.capturable

    def __call__(self, count: int) -> Batch:
        images, rows = self.source(count)
        return Batch(images, self.solvers.rows(images, self.source.positions[rows], rows))


class Expert(Trainable, Memory):
    """A kind of expert adds its other networks, and the objective that trains them."""

    generates: ClassVar[bool] = True
    is_expert: ClassVar[bool] = True

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: Memory | None) -> None:
        super().__init__(networks.backend)
        self.contents, self.expert_settings = contents, config.of(ExpertSettings)
        self.generator = networks.generator(self.expert_settings.width, self.expert_settings.expert_latent, CODE)

    def start_at(self, images: Tensor) -> None:
        self.generator.start_at(images)

    def sampler(self) -> Network:
        """From `generator_input` with standard normal noise to images."""
        return self.generator

    @classmethod
    def replay(cls, memories: Sequence[Memory], weights: Tensor, table: Table, student: Student) -> Source:
        experts = [memory for memory in memories if isinstance(memory, Expert)]
        settings = experts[0].expert_settings
        source = generated(
            [expert.sampler() for expert in experts],
            positions_of(experts, table),
            weights,
            settings.expert_latent,
            lambda noise, rows: generator_input(noise, table.code_of(rows)),
        )
        solvers = None if settings.conditional else Solvers.of([expert.contents for expert in experts], table)
        return Relabelled(source, solvers) if solvers else source
