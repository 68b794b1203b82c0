"""Running a method on a task or on a stream, so that whatever does not finish is taken back."""

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fastlife.budget import fit_into
from fastlife.data.images import Images
from fastlife.data.labels import reconciled
from fastlife.errors import InputError
from fastlife.growth.change_points import WINDOW
from fastlife.methods import METHODS
from fastlife.snapshots import changing
from fastlife.state import State, free_name
from fastlife.tasks.task import Task
from fastlife.training import distributed
from fastlife.training.logs import Callback
from fastlife.training.loop import Journal
from fastlife.training.settings import TrainingSettings
from fastlife.training.trainer import Log, Trainer
from fastlife.types import Label, Record


@dataclass
class Request:
    """What one call of `learn` was asked for."""

    steps: int | None = None
    withhold: Sequence[Label] = ()
    callbacks: Sequence[Callback] = ()
    journal: Journal = field(default_factory=Journal)
    report_every: int = 25
    minutes: float | None = None  # for each task, in place of `steps`
    seconds_per_step: dict[str, float] = field(default_factory=dict)  # what the minutes allow each job

    def __post_init__(self) -> None:
        if self.steps is not None and not (isinstance(self.steps, int) and 1 <= self.steps <= 10**7):
            raise InputError(f"steps must be a whole number from 1 to 10,000,000, not {self.steps!r}")
        if self.minutes is not None and (self.steps is not None or not 0 < self.minutes < math.inf):
            raise InputError("minutes must be above 0, and takes the place of steps; give one of the two")

    def task(self, images: Images) -> Task:
        return Task(images, Log(images.name, self.callbacks), self.steps, self.withhold)

    def trainer(self, state: State, log: Log) -> Trainer:
        key = (state.config.seed, state.revision)
        settings = state.config.of(TrainingSettings)
        return Trainer(settings, state.device, key, log, self.journal, self.report_every, self.seconds_per_step)


def require_same_images(images: Images) -> None:
    if distributed.world() > 1:
        content = images.fingerprint(ordered=True)
        distributed.require_same(content, f"hold different images as {images.name}; give every process the same")


def require_translation(state: State, paired: bool) -> None:
    if paired and not METHODS[state.config.method].translates:
        raise InputError(f"{state.config.method} does not translate; use method gmm, or leave the targets out")


def require_suitable(state: State, images: Images) -> None:
    name = state.config.method
    require_translation(state, images.targets is not None)
    if METHODS[name].needs_labels and (images.labels is None or None in images.labels):
        raise InputError(f"{name} needs a label for every image, and {images.name} lacks some; learn with labels")


def _run_method(state: State, task: Task, request: Request) -> None:
    require_same_images(task.images)
    state.pin_features()
    task.known_labels = set(map(str, state.labels))
    if task.images.labels is not None:
        labels = reconciled(state.labels, task.images.labels)
        task.spellings = {str(old): str(new) for old, new in zip(task.images.labels, labels, strict=True) if old != new}
        task.images = dataclasses.replace(task.images, labels=labels)
    METHODS[state.config.method].learn(state, task, request.trainer(state, task.log))
    state.memories.drop_optimisers(keeping=task.log.record["expert"])


def with_steps(state: State, images: Images, request: Request) -> Request:
    """With its minutes turned into steps."""
    if request.minutes is None or not state.parts.generative:
        return request

    def trial(twin: State, some: Images, steps: int, callback: Callback) -> Record:
        return learn_task(twin, some, Request(steps, request.withhold, [callback], report_every=1))

    budget = fit_into(60 * request.minutes, state, images, trial)
    return dataclasses.replace(request, steps=budget.steps, seconds_per_step=budget.seconds_per_step, minutes=None)


def learn_task(state: State, images: Images, request: Request) -> Record:
    """For a method that learns streams, the images are the next part of its stream."""
    require_suitable(state, images)
    request = with_steps(state, images, request)
    earlier = state.sources.get(images.fingerprint(bare=True))  # the same images again stay under their name
    if request.journal.position:
        name = state.tasks[-1]["name"]
    else:
        name = images.name if earlier and earlier["task"] == images.name else free_name(images.name, state.tasks)
    if METHODS[state.config.method].chunks:
        windows = (images[start : start + WINDOW] for start in range(request.journal.position, len(images), WINDOW))
        record = learn_stream(state, windows, name, len(images), request)
        state.note_learnt(images, len(images))
        return record
    task = request.task(images if name == images.name else dataclasses.replace(images, name=name))
    with changing(state):
        _run_method(state, task, request)
        state.tasks.append(task.log.record)
        state.note_learnt(images, len(images))
    task.log.emit("task", **task.log.record)
    return task.log.record


def _extend(record: Record, chunk: Record) -> None:
    """A steady stream is one record, however long."""
    for key in ("images", "steps"):
        record[key] += chunk[key]
    for name, seconds in chunk["seconds"].items():
        record["seconds"][name] = record["seconds"].get(name, 0) + seconds
    by_label = {str(entry["label"]): entry for entry in record["classes"]}
    for entry in chunk["classes"]:
        if earlier := by_label.get(str(entry["label"])):
            earlier |= {key: earlier[key] + entry[key] for key in ("images", "held_out", "correct")}
        else:
            record["classes"].append(entry)
    if "pruned" in chunk:
        record["pruned"] = record.get("pruned", []) + chunk["pruned"]
    if "replay_mse" in chunk:
        record["replay_mse"] = record.get("replay_mse", {}) | chunk["replay_mse"]
    record |= {key: chunk[key] for key in ("memorisation", "end_noticed") if key in chunk}


def learn_stream(state: State, batches: Iterable[Images], name: str, length: int | None, request: Request) -> Record:
    """In constant memory. If it fails or is interrupted, the chunks that were finished are kept."""
    cut, position, log = METHODS[state.config.method].chunks, request.journal.position, Log(name, request.callbacks)
    assert cut is not None
    if request.minutes is not None:
        raise InputError("a stream of unknown length cannot be fitted into minutes; give steps")
    waiting = time.perf_counter()
    for chunk in cut(state, batches):
        task = request.task(dataclasses.replace(chunk.images, name=name))
        task.ends_domain, task.stream_length, task.log.started = chunk.last, length, waiting
        with changing(state):
            _run_method(state, task, request)
            record = task.log.record | {"start": position, "end_noticed": position + chunk.read}
            if position and record["decision"] == "reuse" and record["expert"] == state.tasks[-1]["expert"]:
                _extend(state.tasks[-1], record)
            else:
                state.tasks.append(record)
        position += len(chunk.images)
        request.journal.commit(position)
        log.emit("chunk", name=name, position=position, length=length, expert=record["expert"])
        waiting = time.perf_counter()
    log.emit("task", **state.tasks[-1])
    return state.tasks[-1]
