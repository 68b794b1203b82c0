"""The one training loop."""

import functools
import math
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastlife.errors import DivergedError
from fastlife.training import distributed, draws
from fastlife.training.graphs import Captured, in_parallel
from fastlife.training.objective import Losses, Objective


def schedule(steps: int, kind: str) -> tuple[Tensor, Tensor]:
    """Each step's learning rate scale, and its weights' share in the running average.

    `decay` ends at a rate of zero, `steady` only warms up, and `constant` neither warms up nor averages.
    """
    t = torch.arange(1, steps + 1, dtype=torch.float64)
    if kind == "constant":
        return torch.ones_like(t), torch.ones_like(t)
    scale = (t / min(50, 1 + steps / 10)).clamp(max=1)
    if kind == "decay":
        scale = scale * (2 * (1 - (t - 1) / steps)).clamp(max=1)
    return scale, 1 / (1 + t / (16 if kind == "decay" else 8))


class Job:
    """A run of equal steps, each of which updates all its objectives. Calling it with a number runs that step."""

    def __init__(
        self, objectives: Sequence[Objective], kind: str, key: object, device: torch.device, bfloat16: bool
    ) -> None:
        """`kind` is the schedule's, and `key` seeds the steps."""
        self.objectives, self.key, self.device = objectives, key, device
        self.steps = math.ceil(objectives[0].feed.steps * objectives[0].effort)
        self.optimisers = [optimiser for objective in objectives for optimiser in objective.optimisers]
        self.capturable = all(objective.feed.capturable for objective in objectives)
        self.capturable &= self.optimisers[0].owner.backend != "reference"  # its replay asks the host for its groups
        self.half = device.type == "cuda" and bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False)

        scale, averaging = schedule(self.steps, kind)
        columns = []
        for objective in objectives:
            for optimiser in objective.optimisers:
                optimiser.start()
                columns.append(optimiser.schedule(objective.feed.pace * scale, averaging))
        progress = torch.linspace(0, 1, self.steps)[:, None]
        self.rates_by_step = torch.cat([*columns, progress], 1).to(device)
        self.rates = torch.zeros_like(self.rates_by_step[0])  # at a fixed address, for a captured step
        for optimiser, rates in zip(self.optimisers, self.rates[:-1].split(3), strict=True):
            optimiser.rates = rates
        self.captured = Captured(self.step, device, self.capturable) if device.type == "cuda" else None

    def step(self) -> Losses:
        parts = [functools.partial(objective.step, self.rates[-1]) for objective in self.objectives]
        with torch.enable_grad(), torch.autocast("cuda", torch.bfloat16, self.half, cache_enabled=False):
            return {name: loss.detach() for name, loss in in_parallel(self.device, *parts).items()}

    def __call__(self, number: int) -> Losses:
        draws.reseed(self.device, self.key, number)
        self.rates.copy_(self.rates_by_step[number])
        return self.captured() if self.captured else self.step()

    def buffers(self) -> dict[str, Tensor]:
        """All that training changes: a checkpoint is these and the number of the step."""
        return {
            f"{number}.{name}": buffer
            for number, optimiser in enumerate(self.optimisers)
            for name, buffer in optimiser.buffers().items()
        }

    def close(self) -> None:
        if self.captured:
            self.captured.close()


class Journal:
    """Where checkpoints go. This one keeps none."""

    position = 0  # images of a stream that an earlier attempt has learnt

    def resume(self, job: Job) -> int:
        """Restores the job's buffers from a checkpoint, if there is one. Returns the steps done."""
        return 0

    def checkpoint(self, job: Job, done: int) -> None:
        """Offered after every step."""

    def commit(self, position: int) -> None:
        """The learner is whole again, `position` images into a stream."""


def train(
    job: Job, journal: Journal, report_every: int, seconds_per_step: float | None = None
) -> Iterator[tuple[int, dict[str, float]]]:
    """Runs the job's steps, and now and then yields how many are done and their last losses.

    While it is behind `seconds_per_step`, it leaves out every other step. The schedule still runs to its end.
    """
    resumed = journal.resume(job)
    start, behind = time.perf_counter(), False
    for done in range(resumed + 1, job.steps + 1):
        reports = done % report_every == 0 or done == job.steps
        if behind and done % 2 and not reports:
            continue
        losses = job(done - 1)
        if reports:
            values = dict(zip(losses, distributed.average(torch.stack(list(losses.values()))).tolist(), strict=True))
            if not all(map(math.isfinite, values.values())):
                raise diverged(done)
            yield done, values
            if seconds_per_step is not None:
                behind = distributed.agreed(time.perf_counter() - start > seconds_per_step * (done - resumed))
        journal.checkpoint(job, done)


def diverged(step: int) -> DivergedError:
    return DivergedError(f"training diverged by step {step}, and the earlier state is kept; lower the learning rates")
