"""From a task to its rehearsal: its weight beside the past, and how long and how hard to train on it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastlife.data.tensors import to_tensor
from fastlife.memories.contents import Domain
from fastlife.replay.sources import Stored
from fastlife.replay.table import UNLABELLED, Table
from fastlife.state import State
from fastlife.tasks.admission import Data, prepare, register_labels
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.tasks.task import Task
from fastlife.training.settings import TrainingSettings

FULL_TASK = 256  # images; a smaller task counts for less
FULL_PACE = 0.25  # the share of a known domain's images at which more of them are learnt as hard as a new domain's
SHORT_RUN = 250  # updates; fewer leave a trained student no time to settle after steps at the full rate


class StreamPart(NamedTuple):
    """How a chunk of a stream is learnt."""

    share: float  # of its domain, which the chunk stands in for
    steps: int
    usual_steps: int  # if the user had not asked for a number


def _familiar_pace(table: Table, domain: Domain, labels: Tensor) -> float:
    """Below 1 for a few more images of a known domain and known labels, which should only nudge the networks."""
    known = set(table.label[table.domain == domain.id].tolist())
    if not known or not set(labels.unique().tolist()) <= {UNLABELLED, *known}:
        return 1.0
    return min(1.0, len(labels) / (len(labels) + domain.images) / FULL_PACE)


def _shares(table: Table, data: Data) -> Tensor:
    """The task's part in each row. The parts of the rows that are not rare add up to 1, if it has any."""

    def shares(stored: Stored, count: int) -> Tensor:
        return stored.rows.cpu().bincount(minlength=len(table)).double() / max(1, count)

    drawable = shares(data.for_generators, len(data.for_generators))
    return drawable + shares(data.for_classifiers.among(table.rare), max(len(data.images), len(data.for_classifiers)))


def _task_weights(table: Table, domain: Domain, shares: Tensor, images: int) -> Tensor:
    """A full task adds a weight of 1. An image of a known label counts for no more than the earlier ones."""
    weight = min(1.0, images / FULL_TASK)
    past = table.weights(withheld=True, rare=True) * (table.domain == domain.id)
    even = images * float(past[~table.rare].sum()) / domain.images if domain.images else weight
    familiar = ~table.labelled | torch.isin(table.label, table.label[past > 0])
    return shares * torch.where(familiar, min(weight, even), weight)


def _start_networks(state: State, domain: Domain, data: Data) -> None:
    if not domain.images:
        indices = data.shown.for_generators
        some = to_tensor(data.shown.pixels[indices[:: 1 + len(indices) // 256].numpy()], state.device)
        state.memories.holder(domain).start_at(some)
        if not state.tasks:
            state.student.decoder.start_at(some)
        if state.config.of(TrainingSettings).schedule:
            # A new domain's gradients are far larger than Adam's moments expect, and its steps would wreck the student.
            kept = state.student.optimiser_states
            state.student.optimiser_states = {name: kept[name] for name in kept if name == "classifier"}
    state.grow()


def ignore_rare_labels(state: State, table: Table) -> None:
    state.student.ignore(sorted(set(range(table.labels)) - set(table.label[~table.rare].tolist())))


def plan(
    state: State, task: Task, domain: Domain, part: StreamPart | None = None, labelled_alone: bool = False
) -> Rehearsal:
    """With `labelled_alone`, the method will draw some of its decoder's batches from the labelled images only."""
    settings, images = state.config.of(TrainingSettings), task.images
    labels = register_labels(state.labels, images.labels or [None] * len(images))
    pace = _familiar_pace(state.table(), domain, labels) if settings.schedule else 1.0
    if part and pace < 1:
        pace = min(1.0, part.share / FULL_PACE)
    usual_steps = part.usual_steps if part else settings.steps_for(len(images), pace)
    steps = part.steps if part else task.steps or usual_steps

    data = prepare(state, images, labels, domain, min(steps, usual_steps), labelled_alone)
    _start_networks(state, domain, data)
    replay = state.replay()
    table = replay.table
    ignore_rare_labels(state, table)

    shares, old = _shares(table, data), table.weights(rare=True)
    size = min(1.0, len(images) / FULL_TASK)
    if part:  # the images take the place of some of their domain's weight
        new = shares * part.share * size
        old = old * (1 - part.share * size * (shares > 0).double())
    else:
        new = _task_weights(table, domain, shares, len(images))
    withheld = {str(state.labels[state.label_index(label)]) for label in task.withhold}
    for row, cluster in enumerate(table.clusters):
        if new[row]:
            cluster.weight, cluster.withheld = float(old[row] + new[row]), False
            cluster.tasks = list(dict.fromkeys([*cluster.tasks, images.name]))
        if cluster.label in withheld:
            cluster.withheld, old[row] = True, 0
    domain.images += len(images)

    rehearsal = Rehearsal(state.config, replay, table, old, new, data, steps, usual_steps, pace=pace, log=task.log)
    rehearsal.floor = settings.min_new_share * min(size, pace)
    if state.tasks and settings.schedule and size < 1:
        rehearsal.student_pace = min(1.0, steps / SHORT_RUN)
    return rehearsal
