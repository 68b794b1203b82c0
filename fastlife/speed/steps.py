"""Getting at a method's training step, to time it alone."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import fastlife
from fastlife.data import Images
from fastlife.learner import Learner
from fastlife.learning import Request
from fastlife.methods import METHODS
from fastlife.snapshots import changing, copy_of
from fastlife.training.loop import Job
from fastlife.training.trainer import Trainer


@dataclass
class _Reached(Exception):
    job: Job


class _Stopping(Trainer):
    def run(self, name: str, job: Job) -> None:
        raise _Reached(job)


def first_job(learner: Learner, images: Images) -> Job:
    """The job that `learn` would start with. The learner is left in the middle of the task."""
    state, request = learner.state, Request()
    task = request.task(images)
    try:
        METHODS[state.config.method].learn(state, task, _Stopping(**vars(request.trainer(state, task.log))))
    except _Reached as reached:
        return reached.job
    raise AssertionError("the method trained nothing")


def add_expert(learner: Learner, images: Images) -> None:
    """A one-step task, without fitting the other experts' priors again, which no timed work reads."""
    state, request = learner.state, Request(steps=1)
    task = request.task(images)
    task.ends_domain = False
    with changing(state):
        METHODS[state.config.method].learn(state, task, request.trainer(state, task.log))
        state.tasks.append(task.log.record)


def taught(
    experts: int, images: int, device: torch.device, method: str = "dts", **settings: Any
) -> tuple[Learner, Images]:
    """A learner with one-step experts, and images for one more task."""
    learner = fastlife.create(method, device=str(device), backbone="none", max_experts=4096, threshold=1e-3, **settings)
    learner.state.config = learner.config.settled(photos=False)
    shape = (images, learner.config.size, learner.config.size, learner.config.channels)
    pixels = (np.random.default_rng(i).integers(0, 8, shape, np.uint8) + 248 * i // experts for i in range(experts + 1))
    *earlier, new = (Images(x, [i] * len(x) if method == "cycle-cvae" else None) for i, x in enumerate(pixels))
    for task in earlier:
        add_expert(learner, task)
    return learner, new


def on_backend(learner: Learner, backend: str) -> Learner:
    """A copy with the same weights."""
    other = copy.copy(learner)
    other.state = copy_of(learner.state, backend)
    return other
