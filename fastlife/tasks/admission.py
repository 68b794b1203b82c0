"""Entering a task's images in their domain: its signature, its labels and clusters, and what each network may see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastlife.data.images import Images
from fastlife.features import extractors
from fastlife.features.appearance import APPEARANCE, appearance
from fastlife.features.kmeans import kmeans, nearest
from fastlife.growth.check import Check
from fastlife.memories.contents import Domain
from fastlife.memories.experts import ExpertSettings
from fastlife.nn.codes import CODE
from fastlife.ops import Moments
from fastlife.privacy import guard
from fastlife.privacy.patchworks import HANDFUL, SCRAMBLED, patchworks
from fastlife.replay.sources import Pixels, Stored
from fastlife.replay.table import POOLED, UNLABELLED, Cluster, label_indices
from fastlife.state import State
from fastlife.tasks.task import Task
from fastlife.training.settings import TrainingSettings
from fastlife.types import Array, Label


@dataclass
class Data:
    """A task's images as each kind of network draws them. Only classifiers draw them all as they are."""

    images: Images
    shown: guard.Shown
    for_generators: Stored
    for_student: Stored
    for_classifiers: Stored
    untaught: Array  # the indices of labelled images that not even the classifiers draw


def _signature(images: Images, check: Check, known: bool, private: bool) -> dict[str, Moments]:
    """A handful of images add nothing to a known domain's, and start a new one by their patchworks."""
    distinct = guard.distinct_rows(images) if private else None
    if distinct is None or len(distinct) >= HANDFUL:
        return check.signature()
    if known:
        return {}
    found = replace(
        check, embeddings=None, pixels=patchworks(images.pixels, distinct, guard.FEWEST_ROWS, SCRAMBLED)
    ).signature()
    count = min(len(images), HANDFUL)
    return {name: Moments(count, m.mean, m.covariance * (count - 1)) for name, m in found.items()}


def admit(state: State, task: Task, check: Check, domain: Domain) -> None:
    """Records the decision, and adds the images to the domain's signature."""
    known, expert = bool(domain.images), state.memories.holder(domain).contents.id
    domain.add_signature(_signature(task.images, check, known, state.config.private))
    if task.images.name not in domain.tasks:
        domain.tasks.append(task.images.name)
    task.log.record |= {**check.decision(domain if known else None), "expert": expert, "images": len(task.images)}
    task.log.end_check()


def register_labels(known: list[Label], labels: Sequence[Label | None]) -> Tensor:
    """[n] each label's index in `known`, which gains the new ones."""
    index = label_indices(known)
    for label in sorted({label for label in labels if label is not None}, key=lambda own: (type(own) is str, own)):
        if str(label) not in index:
            index[str(label)] = len(known)
            known.append(label)
    return torch.tensor([UNLABELLED if label is None else index[str(label)] for label in labels])


class _Clustering:
    """Finds images their clusters in one domain. A new label gets new ones."""

    def __init__(self, state: State, domain: Domain) -> None:
        self.domain, self.memory = domain, state.memories.holder(domain)
        self.contents, self.next_id = self.memory.contents, state.memories.next_cluster_id()
        self.conditional = state.config.of(ExpertSettings).conditional
        self.names = {index: name for name, index in label_indices(state.labels).items()}

    def _add(self, label: int, codes: Tensor, centres: Tensor, rare: bool = False) -> list[int]:
        ids = range(self.next_id, self.next_id + len(codes))
        self.next_id = ids.stop
        return self.contents.add(
            [Cluster(id, self.domain.id, self.names[label], rare=rare) for id in ids], codes, centres
        )

    def ids(self, labels: Tensor, appearances: Tensor | None) -> Tensor:
        """[n] from each image's label and, where a label has several clusters, its appearance."""
        present, existing = labels.unique().tolist(), self.contents.positions(self.domain)
        ids = torch.empty_like(labels)
        for label in present:
            members = labels == label
            positions = existing.get(self.names[label])
            if not positions:
                centres = torch.zeros(1, APPEARANCE)
                if appearances is not None:
                    centres = kmeans(appearances[members], self.memory.clusters_per_task // len(present))
                positions = self._add(label, self.contents.new_codes(len(centres), self.conditional), centres)
            own = torch.tensor([self.contents.clusters[position].id for position in positions])
            chosen = 0 if appearances is None else nearest(appearances[members], self.contents.centres[positions].cpu())
            ids[members] = own[chosen]
        return ids

    def rare_ids(self, labels: Tensor) -> Tensor:
        existing, ids = self.contents.positions(self.domain, rare=True), torch.empty_like(labels)
        for label in labels.unique().tolist():
            positions = existing.get(self.names[label])
            positions = positions or self._add(label, torch.zeros(1, CODE), torch.zeros(1, APPEARANCE), rare=True)
            ids[labels == label] = self.contents.clusters[positions[0]].id
        return ids


def prepare(state: State, images: Images, labels: Tensor, domain: Domain, steps: int, labelled_alone: bool) -> Data:
    """Decides what each network may see in `steps` updates, and gives every image its cluster."""
    clustering = _Clustering(state, domain)
    shown = guard.unguarded(images, labels)
    if state.config.private:
        needed = guard.rows_needed(state.config.of(TrainingSettings), steps)
        shown = guard.guarded(images, labels, needed, bool(clustering.contents.positions(domain)), labelled_alone)
    appearances = None
    if clustering.memory.clusters_per_task:
        appearances = extractors.rows(appearance, shown.pixels, state.device)

    def ids_of(indices: Tensor) -> Tensor:
        return clustering.ids(shown.labels[indices], None if appearances is None else appearances[indices])

    generator_ids = ids_of(shown.for_generators)  # these make the clusters
    student_ids = ids_of(shown.for_student)
    untaught = shown.held_out[shown.labels.numpy()[shown.held_out] >= 0]  # a rare label has none to spare
    labelled = (labels != UNLABELLED).index_fill(0, torch.from_numpy(untaught), False).nonzero()[:, 0]
    rare, classifier_ids = shown.labels[labelled] == POOLED, torch.empty_like(labelled)
    classifier_ids[~rare] = ids_of(labelled[~rare])
    classifier_ids[rare] = clustering.rare_ids(labels[labelled[rare]])

    table, pixels = state.table(), Pixels(shown.pixels, state.device)
    rows = table.rows(classifier_ids)
    for cluster, count in zip(table.clusters, rows.bincount(minlength=len(table)).tolist(), strict=True):
        cluster.images += count
    sizes = labels[labelled].bincount()
    repeats = (guard.rare_floor(sizes) / sizes[labels[labelled]]).round().clamp(min=1).long()
    return Data(
        images,
        shown,
        for_generators=Stored(pixels, shown.for_generators, table.rows(generator_ids)),
        for_student=Stored(pixels, shown.for_student, table.rows(student_ids)),
        for_classifiers=Stored(pixels, labelled.repeat_interleave(repeats), rows.repeat_interleave(repeats)),
        untaught=untaught,
    )
