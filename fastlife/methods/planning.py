"""From a task's images to its lesson: their modes, their weight beside the past, and how hard to train on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastlife.data.images import Images, Label
from fastlife.methods.lesson import Data
from fastlife.methods.state import State
from fastlife.parts import features, privacy
from fastlife.parts.batches import Pixels, Real
from fastlife.parts.privacy import POOLED, UNLABELLED
from fastlife.parts.teacher import Teacher

FULL_TASK = 256  # images; a smaller task counts for less
FULL_PACE = 0.25  # the share of a known domain's images at which more of them are learnt as hard as a new domain's
SHORT_RUN = 250  # updates; fewer leave a trained student no time to settle after steps at the full rate


def label_indices(known: list[Label], labels: Sequence[Label | None]) -> Tensor:
    """[n] each label's index in `known`, which gains the new ones."""
    index = {str(label): i for i, label in enumerate(known)}
    named = {label for label in labels if label is not None}
    for label in sorted(named, key=lambda value: (type(value) is str, value)):
        if index.setdefault(str(label), len(index)) == len(known):
            known.append(label)
    numbers = {None: UNLABELLED} | {label: index[str(label)] for label in named}
    return torch.tensor([numbers[label] for label in labels])


def familiar_pace(teacher: Teacher, domain: int, labels: Tensor) -> float:
    """Below 1 for a few more images of a known domain and known labels, which should only nudge the networks."""
    known = {mode.label for mode in teacher.modes if mode.domain == domain}
    if not known or not set(labels.unique().tolist()) <= {UNLABELLED, *known}:
        return 1.0
    return min(1.0, len(labels) / (len(labels) + teacher.domains[domain].images) / FULL_PACE)


def prepared(state: State, images: Images, labels: Tensor, domain: int, steps: int, labelled_alone: bool) -> Data:
    """Decides what each network may see in `steps` updates, and gives every image its mode."""
    c, teacher = state.config, state.teacher
    shown = privacy.unguarded(images, labels)
    if c.private:
        known = bool(teacher.modes_by_label(domain))
        shown = privacy.guarded(images, labels, privacy.rows_needed(c, steps), known, labelled_alone)

    looks = None
    if c.expert == "gan" and c.conditional:  # other kinds could not tell an image's cluster
        looks = features.rows(features.appearance, shown.pixels, state.device)

    def assigned(rows: Tensor) -> Tensor:
        return teacher.assign(domain, shown.labels[rows], None if looks is None else looks[rows])

    pixels = Pixels(shown.pixels, state.device)
    for_generators = Real(pixels, shown.for_generators, assigned(shown.for_generators))  # these make the clusters
    for_student = Real(pixels, shown.for_student, assigned(shown.for_student))

    rows = (labels != UNLABELLED).nonzero()[:, 0]
    rare, modes = shown.labels[rows] == POOLED, torch.empty_like(rows)
    modes[~rare], modes[rare] = assigned(rows[~rare]), teacher.assign_rare(domain, labels[rows[rare]])
    for mode, count in zip(teacher.modes, modes.bincount().tolist(), strict=False):
        mode.images += count
    sizes = labels[rows].bincount()
    repeats = (privacy.rare_floor(sizes) / sizes[labels[rows]]).round().clamp(min=1).long()
    for_classifiers = Real(pixels, rows.repeat_interleave(repeats), modes.repeat_interleave(repeats))
    return Data(images, shown, for_generators, for_student, for_classifiers)


def mode_shares(teacher: Teacher, data: Data) -> Tensor:
    """[modes] the task's part in each. The generated modes' parts add up to 1, if it has any."""

    def shares(real: Real, count: int) -> Tensor:
        return real.modes.cpu().bincount(minlength=len(teacher.modes)).double() / max(1, count)

    rare = data.for_classifiers.among(teacher.table().rare)
    return shares(data.for_generators, len(data.for_generators)) + shares(
        rare, max(len(data.images), len(data.for_classifiers))
    )


def task_weights(teacher: Teacher, domain: int, shares: Tensor, images: int) -> Tensor:
    """[modes] a full task adds a weight of 1. An image of a known label counts for no more than the earlier ones."""
    weight, earlier = min(1.0, images / FULL_TASK), teacher.domains[domain].images
    past = [mode for mode in teacher.modes if mode.domain == domain and mode.weight]
    known = {mode.label for mode in past}
    even = images * sum(mode.weight for mode in past if not mode.rare) / earlier if earlier else weight
    familiar = torch.tensor([mode.label < 0 or mode.label in known for mode in teacher.modes])
    return shares * torch.where(familiar, min(weight, even), weight)
