"""The one training loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastlife.errors import DivergedError
from fastlife.training import distributed, draws
from fastlife.training.adam import Adam
from fastlife.training.graphs import Captured, Losses, Step

Event = dict[str, Any]
Callback = Callable[[Event], None]


@dataclass
class Job:
    """A run of equal steps. A step is a function of the optimisers' buffers and the seed, and of nothing else."""

    step: Step
    optimisers: dict[str, Adam]
    progress: Tensor  # a scalar that the loop moves from 0 to 1
    capturable: bool = True
    effort: float = 1.0  # its updates for each of the task's

    def buffers(self) -> dict[str, Tensor]:
        """All that training changes: a checkpoint is these and the number of the step."""
        return {
            f"{name}.{part}": getattr(o, part) for name, o in self.optimisers.items() for part in ("weights", "moments")
        }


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


def schedule(steps: int, kind: str) -> tuple[Tensor, Tensor]:
    """Each step's learning rate scale, and its weights' share in the running average."""
    t = torch.arange(1, steps + 1, dtype=torch.float64)
    if kind == "constant":
        return torch.ones_like(t), torch.ones_like(t)
    scale = (t / min(50, 1 + steps / 10)).clamp(max=1)
    if kind == "decay":
        scale = scale * (2 * (1 - (t - 1) / steps)).clamp(max=1)
    return scale, 1 / (1 + t / (16 if kind == "decay" else 8))


class Stepper:
    """Runs a job's steps by number."""

    def __init__(self, job: Job, steps: int, kind: str, key: object, bfloat16: bool) -> None:
        self.job, self.key, self.device = job, key, job.progress.device
        rates = [optimiser.schedule(*schedule(steps, kind)) for optimiser in job.optimisers.values()]
        self.table = torch.cat([*rates, torch.linspace(0, 1, steps)[:, None]], 1).to(self.device)
        self.knobs = torch.zeros_like(self.table[0])
        for i, optimiser in enumerate(job.optimisers.values()):
            optimiser.rates = self.knobs[3 * i : 3 * i + 3]
        job.progress.data = self.knobs[-1]
        cuda = self.device.type == "cuda"
        half = cuda and bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False)

        def step() -> Losses:
            with torch.enable_grad(), torch.autocast("cuda", torch.bfloat16, half, cache_enabled=False):
                return {name: loss.detach() for name, loss in job.step().items()}

        self.step = Captured(step, self.device, job.capturable) if cuda else step

    def __call__(self, number: int) -> Losses:
        draws.reseed(self.device, self.key, number)
        self.knobs.copy_(self.table[number])
        return self.step()

    def close(self) -> None:
        if isinstance(self.step, Captured):
            self.step.close()


def train(stepper: Stepper, journal: Journal, report_every: int) -> Iterator[tuple[int, dict[str, float]]]:
    """Runs the job, and now and then yields the steps done and their last losses."""
    job, steps = stepper.job, len(stepper.table)
    for done in range(journal.resume(job) + 1, steps + 1):
        losses = stepper(done - 1)
        if done % report_every == 0 or done == steps:
            values = dict(zip(losses, distributed.average(torch.stack(list(losses.values()))).tolist(), strict=True))
            if not all(map(math.isfinite, values.values())):
                raise _diverged(done)
            yield done, values
        journal.checkpoint(job, done)
    for optimiser in job.optimisers.values():
        if not optimiser.weights.isfinite().all():
            raise _diverged(steps)
        optimiser.count += steps
        optimiser.release()


def _diverged(step: int) -> DivergedError:
    return DivergedError(f"training diverged by step {step}, and the earlier state is kept; lower the learning rates")
