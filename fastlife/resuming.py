"""Learning into a run folder, so that the same command picks up after any interruption.

Every step is a function of the optimisers' buffers and the seed. So a resumed task starts again from the last
finished state, makes the same decision and networks, and then loads the buffers and skips the steps done.
"""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastlife.data.images import Images, join
from fastlife.errors import InputError
from fastlife.growth.check import RuleSettings
from fastlife.learning import Request, learn_task, require_same_images, require_suitable, with_steps
from fastlife.methods import METHODS
from fastlife.runs import RunFolder
from fastlife.runs.reading import ReadingCheckpoint
from fastlife.snapshots import snapshot
from fastlife.state import State
from fastlife.training import distributed
from fastlife.training.loop import Job, Journal
from fastlife.types import Record

CHECKPOINT_SECONDS = 30.0
log = logging.getLogger("fastlife")
Pending = dict[str, Any]  # an unfinished command, as docs/run-format.md describes it


@dataclasses.dataclass
class Work:
    """The sources of one command, and how many images at the start of each the run had learnt before it."""

    sources: Sequence[Images]
    skipped: list[int]

    def tasks(self, as_stream: bool) -> list[Images]:
        pairs = zip(self.sources, self.skipped, strict=True)
        rest = [images[count:] if count else images for images, count in pairs if count < len(images)]
        return [join(rest, " + ".join(images.name for images in rest))] if as_stream and len(rest) > 1 else rest

    def note_stream(self, state: State, position: int) -> None:
        """Tells the state how far into each source the stream has come."""
        for images, skipped in zip(self.sources, self.skipped, strict=True):
            count = min(position, len(images) - skipped)
            if count:
                state.note_learnt(images, skipped + count)
            position -= count


class RunJournal(Journal):
    """Only the first rank writes. `origins` gains each state that it saves."""

    def __init__(
        self, folder: RunFolder, state: State, origins: set[str], work: Work, pending: Pending, interval: float
    ) -> None:
        self.folder, self.state, self.origins, self.work, self.interval = folder, state, origins, work, interval
        self.pending, self.position = pending, pending["position"]
        self.writes = distributed.rank() == 0
        self.saved: dict[str, Tensor] = {}
        self.saved_steps: list[int] = []
        if progress := pending["progress"]:
            try:
                self.saved, self.saved_steps = folder.tensors(progress), progress["steps"]
            except InputError:
                log.warning("the checkpoint of %s is damaged, so that task starts again", pending["name"])
        self._start_task()

    def _start_task(self) -> None:
        self.finished: dict[str, Tensor] = {}  # the buffers of this task's finished jobs
        self.steps: list[int] = []  # done, in each of its jobs so far
        self.due = time.monotonic() + self.interval

    def _buffers(self, job: Job) -> dict[str, Tensor]:
        return {f"{len(self.steps) - 1}/{name}": buffer for name, buffer in job.buffers().items()}

    def _copies(self, job: Job) -> dict[str, Tensor]:
        return {name: buffer.to("cpu", copy=True).contiguous() for name, buffer in self._buffers(job).items()}

    def resume(self, job: Job) -> int:
        number = len(self.steps)
        done = self.saved_steps[number] if number < len(self.saved_steps) else 0
        self.steps.append(done)
        if done:
            for name, buffer in self._buffers(job).items():
                buffer.copy_(self.saved[name])
        if done == job.steps:
            self.finished |= self._copies(job)
        return done

    def checkpoint(self, job: Job, done: int) -> None:
        self.steps[-1] = done
        if self.writes and done == job.steps:
            self.finished |= self._copies(job)
        if self.writes and time.monotonic() >= self.due:
            entry = self.folder.store("progress", self.finished | self._copies(job))
            self.pending["progress"] = entry | {"steps": self.steps}
            self.folder.update(pending=self.pending)
            self.due = time.monotonic() + self.interval

    def commit(self, position: int) -> None:
        self.work.note_stream(self.state, position)
        self.save(self.pending | {"position": position})

    def begin(self) -> None:
        """Records the command, so that `undo` knows what is unfinished."""
        if self.writes and self.state.revision:
            self.folder.update(pending=self.pending)
        elif self.writes:
            self.folder.write(*snapshot(self.state), self.pending, undoable=False)

    def save(self, pending: Pending | None) -> None:
        """A stream's later chunks leave `undo` pointing at its start."""
        undoable = not self.pending["position"]
        self.pending, self.saved, self.saved_steps = (pending or self.pending) | {"progress": None}, {}, []
        if self.writes:
            self.origins.add(self.folder.write(*snapshot(self.state), pending and self.pending, undoable))
        self._start_task()


def is_one_stream(state: State) -> bool:
    """Whether the sources of one command form one."""
    return METHODS[state.config.method].chunks is not None


def reading_checkpoint(
    folder: RunFolder, interval: float | None = None, claim: Callable[[], None] = lambda: None
) -> ReadingCheckpoint:
    interval = CHECKPOINT_SECONDS if interval is None else interval
    return ReadingCheckpoint(folder, distributed.rank(), distributed.world(), interval, claim)


def require_learnable(state: State, tasks: Sequence[Images]) -> None:
    """Refuses now what would otherwise fail after the earlier tasks have been learnt."""
    state.extractors[state.config.of(RuleSettings).features]
    for images in tasks:
        require_suitable(state, images)
        if state.parts.generative:
            state.check(images)


def _already_learnt(state: State, sources: Sequence[Images]) -> list[int]:
    """How many images at the start of each source to pass over. Says which."""
    counts, seen = [], set()
    for images in sources:
        earlier = state.learnt_from(images) or {"images": 0}
        counts.append(len(images) if images.fingerprint() in seen else earlier["images"])
        seen.add(images.fingerprint())
        if counts[-1] and distributed.rank() == 0:
            which = "its images" if counts[-1] == len(images) else f"its first {counts[-1]} images"
            advice = "--again repeats them"
            if earlier.get("reduced"):
                advice = "to bring back a label that was forgotten since, give its images alone"
            log.warning("%s: passing over %s, which are already learnt; %s", images.name, which, advice)
    return counts


def _resumed(left: Pending | None, command: Pending, names: list[str]) -> Pending | None:
    """What is left of this command, if it is the one that was left unfinished."""
    if left is None:
        return None
    if left["command"] is None:  # an earlier format says only where it stopped
        stopped_here = names[left["task"] :][:1] == [left["name"]]
        return command | {key: left[key] for key in ("name", "task", "position")} if stopped_here else None
    return left if left["command"] == command["command"] else None


def learn_into(
    folder: RunFolder,
    state: State,
    origins: set[str],
    sources: Sequence[Images],
    request: Request,
    interval: float | None = None,
    again: bool = False,
) -> list[Record]:
    """The first rank holds the folder's lock. Returns the records that this added.

    Sources that the run has learnt are passed over, unless `again`.
    """
    for images in sources:
        require_same_images(images)
    contents = [images.fingerprint(ordered=True) for images in sources]
    settings = state.config.flat() | {"features": None}  # its tag may be added, and it cannot change
    asked = [contents, again, request.steps, request.minutes, list(request.withhold), settings]
    command: Pending = {
        "command": hashlib.sha256(repr(asked).encode()).hexdigest(),
        "skipped": [0] * len(sources),
        "task": 0,
        "position": 0,
        "progress": None,
    }
    streams = is_one_stream(state)
    names = [images.name for images in sources]
    left = distributed.agreed(folder.manifest()["pending"] if folder.exists() else None)
    pending = _resumed(left, command, [" + ".join(names)] if streams else names)
    if pending is None and not again:
        command["skipped"] = _already_learnt(state, sources)
    work = Work(sources, (pending or command)["skipped"])
    tasks = work.tasks(streams)
    if not tasks:
        return []
    if pending:
        log.info("resuming %s", pending["name"])
    elif left:
        log.warning("%s was left unfinished; going on from the last finished state", left["name"])
    pending = pending or command | {"name": tasks[0].name}

    interval = CHECKPOINT_SECONDS if interval is None else interval
    journal, known = RunJournal(folder, state, origins, work, pending, interval), len(state.tasks)
    with distributed.failing_together():
        journal.begin()
    distributed.require_same(folder.exists(), f"do not share {folder.path}; put the run where every process sees it")
    for number in range(pending["task"], len(tasks)):
        own = dataclasses.replace(request, journal=journal)
        if own.minutes is not None:  # the steps are kept, so that a resumed task has the same
            kept = journal.pending.get("steps")
            own = dataclasses.replace(own, steps=kept, minutes=None) if kept else with_steps(state, tasks[number], own)
            journal.pending["steps"] = own.steps
        learn_task(state, tasks[number], own)
        following = number + 1
        journal.save(
            pending | {"task": following, "steps": None, "name": tasks[following].name}
            if following < len(tasks)
            else None
        )
    return state.tasks[known:]
