"""The trainer that a method is given for one task, and the log that they both write to."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fastlife.training import draws
from fastlife.training.logs import Callback
from fastlife.training.loop import Job, Journal, diverged, train
from fastlife.training.objective import Objective
from fastlife.training.settings import TrainingSettings
from fastlife.types import Record


class Log:
    """One task's record, and the callbacks that hear of its events."""

    def __init__(self, name: str, callbacks: Iterable[Callback] = ()) -> None:
        self.record: Record = {"name": name, "steps": 0, "seconds": {}}
        self.callbacks, self.started = callbacks, time.perf_counter()

    def emit(self, event: str, **details: Any) -> None:
        with draws.paused():
            for callback in self.callbacks:
                callback({"event": event, **details})

    def add_time(self, name: str, seconds: float) -> None:
        self.record["seconds"][name] = self.record["seconds"].get(name, 0) + seconds

    def end_check(self) -> None:
        """The record holds the decision now."""
        self.add_time("check", time.perf_counter() - self.started)
        self.emit("decision", **self.record)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add_time(name, time.perf_counter() - start)


@dataclass
class Trainer:
    settings: TrainingSettings
    device: torch.device
    key: tuple[int, int]  # the run's seed and revision
    log: Log
    journal: Journal = field(default_factory=Journal)
    report_every: int = 25
    seconds_per_step: dict[str, float] = field(default_factory=dict)  # for the jobs that must keep to a time

    def fit_teacher_and_student(
        self, teacher: Objective | None, *others: Objective | None, schedule: str = "decay"
    ) -> None:
        """Side by side, unless the teacher makes more or fewer updates. Then it trains first."""
        if teacher and teacher.effort != 1:
            self.fit("teacher", teacher, schedule=schedule)
            self.fit("student", *others, schedule=schedule)
        else:
            self.fit("teacher and student", teacher, *others, schedule=schedule)

    def fit(self, name: str, *given: Objective | None, schedule: str = "decay") -> None:
        """Trains objectives of equal effort side by side. Those that have nothing to train on are left out."""
        present = [objective for objective in given if objective and objective.feed]
        for _, alike in itertools.groupby(present, lambda objective: objective.effort):
            self._fit(name, list(alike), schedule)

    def _fit(self, name: str, objectives: list[Objective], schedule: str) -> None:
        key, kind = (*self.key, name), schedule if self.settings.schedule else "constant"
        job = Job(objectives, kind, key, self.device, self.settings.bfloat16)
        with self.log.timing(name), contextlib.closing(job):
            self.run(name, job)
        self.log.record["steps"] = self.log.record["steps"] or objectives[0].feed.steps
        draws.reseed(self.device, key)  # so that what follows is the same after a resumed job

    def run(self, name: str, job: Job) -> None:
        for step, losses in train(job, self.journal, self.report_every, self.seconds_per_step.get(name)):
            self.log.emit("step", name=self.log.record["name"], job=name, step=step, steps=job.steps, losses=losses)
        for optimiser in job.optimisers:
            if not optimiser.weights.isfinite().all():
                raise diverged(job.steps)
            optimiser.finish(job.steps)
