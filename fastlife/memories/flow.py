"""A flow-matching expert. It takes many passes to draw an image, so training replays it from a pool."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.config import Config, number
from fastlife.errors import InputError
from fastlife.memories.contents import Contents
from fastlife.memories.gan import GanSettings
from fastlife.memories.protocol import Memory
from fastlife.nn import Networks
from fastlife.nn.flow import START, Flow
from fastlife.replay.batches import Batches
from fastlife.replay.pools import Pool, Slow
from fastlife.replay.table import Batch, Table
from fastlife.students import Student
from fastlife.training import draws
from fastlife.training.adam import Adam, Trainable, minimise
from fastlife.training.muon import NARROWEST, Muon, hidden_weights
from fastlife.training.objective import Losses, Objective

UNCONDITIONAL = 0.1  # the share of images that are learnt without their code, for guidance
BETAS = (0.9, 0.99)
ADAM_RATE, MUON_RATE = 3, 10  # as multiples of `expert_learning_rate`


@dataclass(frozen=True)
class FlowSettings(GanSettings):
    flow_effort: float = number(3.0, 0.001, 1000, adjustable=True)
    flow_steps: int = number(8, 1, 1000, adjustable=True)
    guidance: float = number(3.0, 0, 100, adjustable=True)


class FlowExpert(Trainable, Memory):
    Settings: ClassVar[type] = FlowSettings
    generates: ClassVar[bool] = True
    is_expert: ClassVar[bool] = True
    kernel_prior: ClassVar[bool] = True

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: Memory | None) -> None:
        super().__init__(networks.backend)
        self.contents, self.settings = contents, config.of(FlowSettings)
        if not self.settings.conditional or {"generator", "critic"} & set(networks.given):
            raise InputError("flow experts are conditional, and have no generator or critic; set expert to gan")
        self.flow = Flow(networks.size, networks.channels, self.settings.width, networks.backend)
        self.pool = Pool(self.draw)

    @property
    def clusters_per_task(self) -> int:
        return self.settings.clusters

    def start_at(self, images: Tensor) -> None:
        self.flow.spectrum.fit(images)

    def _optimisers(self) -> tuple[Adam, Muon]:
        network, rate = self.flow.network, self.settings.expert_learning_rate
        narrowest = min(NARROWEST, 4 * self.settings.width)  # so that even the smallest network has some
        hidden = hidden_weights([network], narrowest)
        rest = set(network.parameters()) - hidden
        return (
            Adam(self, "adam", [network], ADAM_RATE * rate, BETAS, among=rest),
            Muon(self, "muon", [network], MUON_RATE * rate, hidden),
        )

    def objective(self, batches: Batches) -> Objective:
        """On its own replay, a reused expert keeps its earlier velocities (Masip et al., 2023).

        Learning from the replayed images themselves would add their faults to its own, task after task.
        """
        optimisers, flow, new = self._optimisers(), self.flow, batches.new_here
        earlier = copy.deepcopy(flow) if 0 < batches.new < batches.size else None

        def step(progress: Tensor) -> Losses:
            images, rows = batches()
            count, device = batches.size, images.device
            time = draws.normal(count, 1, device).sigmoid().view(-1, 1, 1, 1)
            mirrored = draws.uniform(count, device)[:, None] < 0.5
            codes = batches.table.code_of(rows) * (draws.uniform(count, device)[:, None] > UNCONDITIONAL)
            images = torch.where(mirrored[:, :, None, None], images.flip(3), images)
            point, target = flow.example(images, _noise_like(images), time)
            inputs = point, time, codes, mirrored.float()
            if earlier:
                with torch.no_grad():
                    target[new:] = earlier.residual(*(own[new:] for own in inputs))
            loss = F.mse_loss(flow.residual(*inputs), target)
            minimise(loss, optimisers)
            return {"expert": loss}

        return Objective(step, optimisers, batches, self.settings.flow_effort)

    def freeze(self, examples: Sequence[Batch], table: Table) -> None:
        starts = torch.cat([self.flow.spectrum.coefficients(batch.images) for batch in examples])
        codes = torch.cat([table.code_of(batch.rows) for batch in examples])
        self.flow.fit_start(starts.lerp(_noise_like(starts), START), codes)

    def draw(self, codes: Tensor) -> Tensor:
        shape = self.flow.spectrum.variance.expand(len(codes), -1, -1, -1)
        return self.flow.sample(_noise_like(shape), codes, self.settings.flow_steps, self.settings.guidance)

    def drop_pool(self) -> None:
        self.pool.clear()

    @classmethod
    def replay(cls, memories: Sequence[Memory], weights: Tensor, table: Table, student: Student) -> Slow:
        return Slow({own.contents.id: own.pool for own in memories if isinstance(own, FlowExpert)}, weights, table)


def _noise_like(images: Tensor) -> Tensor:
    """In channels-last memory."""
    return draws.normal_like(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
