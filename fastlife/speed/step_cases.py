"""Whole training steps, as pieces of work to time. Building a case checks that its ways give the same gradients."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastlife.devices import CPU
from fastlife.replay.batches import Batches
from fastlife.speed import stock
from fastlife.speed.steps import first_job, on_backend, taught
from fastlife.speed.stock_step import TrainingStep
from fastlife.speed.timing import Case, Work, agree
from fastlife.training import draws
from fastlife.training.graphs import Captured
from fastlife.training.loop import Job


def repeated(job: Job) -> Work:
    return functools.partial(job, job.steps // 2)


def _gradients(job: Job) -> dict[str, Tensor]:
    """Of one seeded step that changes no weight, by optimiser and parameter."""
    job.rates.copy_(torch.tensor([0.0, 1.0, 0.0] * len(job.optimisers) + [0.5]))
    with draws.seeded(job.device, "agreement"):
        job.step()
    return {f"{adam.name} {key}": own.clone() for adam in job.optimisers for key, own in adam.last_gradients().items()}


def _agree(ours: dict[str, Tensor], theirs: dict[str, Tensor], device: torch.device) -> None:
    for optimiser in {key.split()[0] for key in ours}:
        keys = [key for key in ours if key.split()[0] == optimiser]
        found, expected = (torch.cat([side[key].flatten() for key in keys]) for side in (ours, theirs))
        agree(
            found, expected, 2e-2 if device == CPU else 2e-1
        )  # a rounding flips a few masks; a GPU's steps are in bfloat16


def _batches(job: Job) -> list[Batches]:
    return [objective.feed for objective in job.objectives if isinstance(objective.feed, Batches)]


def _stock_gradients(step: TrainingStep, job: Job) -> dict[str, Tensor]:
    """On the batches and the random numbers that the job's seeded step draws."""
    (teacher, student), c, device = _batches(job), step.config, job.device
    with draws.seeded(device, "agreement"):
        real, rows = teacher()
        noise, mix = draws.normal(c.batch, c.expert_latent, device), draws.uniform(c.batch, device)
        step.teacher_backward(real, teacher.table.code_of(rows), noise, mix)
        images, rows = student()
        step.student_backward(images, student.table.expert_of(rows), draws.normal(len(images), c.latent, device))
    owners = {"generator": step.expert, "critic": step.expert, "student": step.student}
    return {
        f"{adam.name} {key}": owners[adam.name].get_parameter(key).grad for adam in job.optimisers for key in adam.keys
    }


def training_step(
    experts: int = 3, device: torch.device = CPU, compiled: bool = False, checked: bool = True, **settings: Any
) -> Case:
    """D-TS's. `experts` are replayed while one more is trained."""
    learner, images = taught(experts, 1024, device, **settings)
    job, c, pixels = first_job(learner, images), learner.config, torch.from_numpy(images.pixels).to(device)
    ways = {name: (layout, False) for name, layout in stock.LAYOUTS.items()}
    if compiled:
        torch.compiler.reset()
        ways["compiled"] = torch.channels_last, True
    steps = {name: TrainingStep(learner, pixels, _batches(job)[1].new, *way) for name, way in ways.items()}
    for step in steps.values() if checked else []:
        _agree(_gradients(job), _stock_gradients(step, job), device)
    others: dict[str, Work] = dict(steps)
    if device.type == "cuda":
        others |= {f"{name}, graph": Captured(step, device) for name, step in steps.items()}
    shape = f"{c.network}, width {c.parts['width']}, {c.parts['batch']} of {c.size}x{c.size}x{c.channels}"
    return Case(f"D-TS step, {shape}, {experts} replayed", device, repeated(job), others)


def method_step(method: str, device: torch.device = CPU, **settings: Any) -> Case:
    """A method's step beside the same recipe on PyTorch's own layers and autograd, in channels-last memory."""
    learner, images = taught(3, 1024, device, method, **settings)
    with draws.seeded(device, "job"):
        plain = first_job(on_backend(learner, "reference"), images)
    with draws.seeded(device, "job"):
        ours = first_job(learner, images)
    _agree(_gradients(ours), _gradients(plain), device)
    name = ", ".join([f"{method} step", *(f"{key} {value}" for key, value in settings.items())])
    return Case(name, device, repeated(ours), {"the recipe on the reference backend": repeated(plain)})
