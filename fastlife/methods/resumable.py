"""Learning into a run folder, so that the same command picks up after any interruption.

Every step is a function of the optimisers' buffers and the seed. So a resumed task starts again from the last
finished state, makes the same decision and networks, and then loads the buffers and skips the steps done.
"""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastlife.data.images import Images
from fastlife.methods.learner import Learner, Record, Session
from fastlife.runs import RunFolder
from fastlife.runs.migrations import spelt
from fastlife.training import distributed
from fastlife.training.loop import Job, Journal

CHECKPOINT_SECONDS = 30.0
log = logging.getLogger("fastlife")


class RunJournal(Journal):
    """Only the first rank writes."""

    def __init__(self, folder: RunFolder, learner: Learner, pending: dict[str, Any], interval: float) -> None:
        self.folder, self.learner, self.pending, self.interval = folder, learner, pending, interval
        self.writes, self.position = distributed.rank() == 0, pending["position"]
        self.saved = folder.tensors(pending["progress"]) if pending["progress"] else {}
        self.saved_steps = pending["progress"]["steps"] if pending["progress"] else []
        self._start_lesson()

    def _start_lesson(self) -> None:
        self.buffers: dict[str, Tensor] = {}  # of this lesson's jobs so far
        self.steps: list[int] = []
        self.due = time.monotonic() + self.interval

    def resume(self, job: Job) -> int:
        number = len(self.steps)
        buffers = {f"{number}/{name}": buffer for name, buffer in job.buffers().items()}
        self.buffers |= buffers
        self.steps.append(self.saved_steps[number] if number < len(self.saved_steps) else 0)
        for name, buffer in buffers.items() if self.steps[-1] else ():
            buffer.copy_(self.saved[name])
        return self.steps[-1]

    def checkpoint(self, job: Job, done: int) -> None:
        self.steps[-1] = done
        if self.writes and time.monotonic() >= self.due:
            copies = {name: buffer.to("cpu", copy=True) for name, buffer in self.buffers.items()}
            self.pending["progress"] = self.folder.store("progress", copies) | {"steps": self.steps}
            self.folder.update(pending=self.pending)
            self.due = time.monotonic() + self.interval

    def commit(self, position: int) -> None:
        self.save(self.pending | {"position": position})

    def save(self, pending: dict[str, Any] | None) -> None:
        """A stream's later chunks leave `undo` pointing at its start."""
        undoable = not self.pending["position"]
        self.pending, self.saved, self.saved_steps = (pending or self.pending) | {"progress": None}, {}, []
        if self.writes:
            self.learner.origins.add(self.folder.write(*self.learner.snapshot(), pending and self.pending, undoable))
        self._start_lesson()


def require_learnable(learner: Learner, tasks: Sequence[Images]) -> None:
    """Refuses now what would otherwise fail after the earlier tasks have been learnt."""
    learner.extractor(learner.config.features)
    for images in tasks:
        learner.require_suitable(images)
        learner.comparison(images)


def learn_into(
    folder: RunFolder, learner: Learner, tasks: Sequence[Images], session: Session, interval: float = CHECKPOINT_SECONDS
) -> list[Record]:
    """The first rank holds the folder's lock. Returns the records that this added."""
    data, settings = [images.fingerprint() for images in tasks], spelt(dataclasses.asdict(learner.config))
    asked = f"[{data}, {session.steps}, {list(session.withhold)}, {settings}]"
    fresh: dict[str, Any] = {
        "command": hashlib.sha256(asked.encode()).hexdigest(),
        "task": 0,
        "position": 0,
        "progress": None,
    }
    pending = folder.manifest()["pending"] if folder.exists() else None
    if pending and pending["command"] != fresh["command"]:
        log.warning(
            "%s was left unfinished; going on from the last finished state without the rest of it", pending["name"]
        )
        pending = None
    elif pending:
        log.info("resuming %s", pending["name"])
    pending = pending or fresh | {"name": tasks[0].name}
    journal, known = RunJournal(folder, learner, pending, interval), len(learner.tasks)
    if distributed.agreed(not learner.tasks and not pending["progress"]):  # all have read before the first writes
        journal.save(pending)
    for number in range(pending["task"], len(tasks)):
        learner.run(tasks[number], dataclasses.replace(session, journal=journal))
        journal.save(fresh | {"task": number + 1, "name": tasks[number + 1].name} if number + 1 < len(tasks) else None)
    return learner.tasks[known:]
