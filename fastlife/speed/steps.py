"""Getting at a method's training step, to time it alone."""

from dataclasses import dataclass

from fastlife.data import Images
from fastlife.learner import Learner
from fastlife.learning import Request
from fastlife.methods import METHODS
from fastlife.snapshots import changing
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
