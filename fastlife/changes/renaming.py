"""Mending a label's name, or joining it to another label."""

import copy
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from fastlife.data.labels import as_label, reconciled
from fastlife.errors import InputError
from fastlife.state import State
from fastlife.students import ConditionalAutoencoder
from fastlife.tasks.classifiers import classifier_objective, solver_objective
from fastlife.tasks.rebuilding import rebuild_student, require_replay
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.training.trainer import Trainer
from fastlife.types import Label


def respell(state: State, names: Mapping[str, Label]) -> None:
    """Everywhere but in the list of labels."""
    texts = {old: str(new) for old, new in names.items()}
    state.gaussians = state.gaussians.renamed(texts)
    for memory in state.memories:
        for cluster in memory.contents.clusters:
            cluster.label = cluster.label and texts.get(cluster.label, cluster.label)
    for entry in (entry for task in state.tasks for entry in task.get("classes", [])):
        entry["label"] = names.get(str(entry["label"]), entry["label"])
        if "close_to" in entry:
            others = (names.get(str(label), label) for label in entry["close_to"])
            entry["close_to"] = [label for label in others if label != entry["label"]]


def _join_in_networks(state: State, old: int, new: int, steps: int | None, trainer: Trainer) -> None:
    """A classifier has an output for each label, so it is trained again, on replay and on its own joined answers."""
    student, labels, before = state.student, list(state.labels), state.table()
    masses = student.prior.probabilities(before.weights(withheld=True), before)
    respell(state, {str(labels[old]): labels[new]})
    state.set_labels([label for index, label in enumerate(labels) if index != old])
    replay = state.replay()
    student.prior.reshare(masses, replay.table)
    if isinstance(student, ConditionalAutoencoder) and student.labels:
        rebuild_student(state, steps, trainer)
    weights = replay.table.weights(withheld=True, rare=True)
    rehearsal = Rehearsal.of_replay(state.config, replay, replay.table, weights, steps or trainer.settings.min_steps)
    for memory in state.memories:
        if str(labels[new]) in {cluster.label for cluster in memory.contents.clusters}:
            trainer.fit(f"solver {memory.contents.id}", solver_objective(memory, rehearsal))
    if state.student is student and student.classifier is not None:
        require_replay(state, replay)
        earlier, kept = copy.deepcopy(student.classifier), [index for index in range(len(labels)) if index != old]
        columns = torch.tensor(kept, device=state.device)

        def joined_answers(images: Tensor) -> Tensor:
            logits = earlier(images)
            logits[:, new] = torch.maximum(logits[:, new], logits[:, old])
            return logits[:, columns]

        student.classifier.take_outputs(kept)
        student.optimiser_states.pop("classifier", None)
        trainer.fit("classifier", classifier_objective(state, rehearsal, imitating=joined_answers))


def rename(state: State, old: Label, new: Label, steps: int | None, trainer: Trainer) -> None:
    index = state.label_index(old)
    if isinstance(state.labels[index], int) and re.fullmatch(r"0|-?[1-9][0-9]*", str(new)):  # as typed in a command
        new = int(new)
    (label,) = reconciled(state.labels[:index] + state.labels[index + 1 :], [as_label(new)])
    if label is None:
        raise InputError(f"{new!r} marks an unlabelled image; give a name")
    names = [str(known) for known in state.labels]
    if str(label) == names[index] or str(label) not in names:
        respell(state, {names[index]: label})
        state.labels[index] = label
    elif state.parts.generative:
        _join_in_networks(state, index, names.index(str(label)), steps, trainer)
    else:
        respell(state, {names[index]: state.labels[names.index(str(label))]})
        del state.labels[index]
