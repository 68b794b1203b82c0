"""The objectives of the student's classifier and of an expert's solver. Each is None with nothing to learn."""

import torch

from fastlife.memories import Memory
from fastlife.nn.network import Function
from fastlife.state import State
from fastlife.students.autoencoder import AutoencoderSettings
from fastlife.students.classification import ClassifierLoss, ClassifierSettings
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.training.adam import Adam, Trainable
from fastlife.training.objective import Objective


def solver_objective(expert: Memory, rehearsal: Rehearsal) -> Objective | None:
    """Eq. 5.14."""
    contents, table, settings = expert.contents, rehearsal.table, rehearsal.settings
    taught = rehearsal.new if rehearsal.data else rehearsal.old
    if contents.solver is None or not (taught * table.labelled).any():
        return None
    own = table.expert == contents.id
    batches = rehearsal.for_classifier(2 * settings.batch, own)
    known = rehearsal.labels_in(rehearsal.old * own) if rehearsal.data else None
    loss = ClassifierLoss(contents.solver, rehearsal.config.of(ClassifierSettings), batches, known)
    return loss.objective(Adam(contents, "solver", [contents.solver], settings.learning_rate), batches)


def classifier_objective(
    state: State, rehearsal: Rehearsal, trained: bool = False, imitating: Function | None = None
) -> Objective | None:
    """Eq. 5.16. A classifier that has been `trained` with the student has only the rare labels left to learn.

    `imitating` gives the logits to distil, in place of the classifier's own from before the task.
    """
    student, table = state.student, rehearsal.table
    taught = rehearsal.new if rehearsal.data else rehearsal.old
    untaught = table.rare if trained or student.trains_classifier else table.labelled
    if student.classifier is None or not (taught * untaught).any():
        return None
    known = rehearsal.labels_in(rehearsal.old) if rehearsal.data else None
    # Where only the new classes have real images, sharpness would give them away: generate those too.
    some_absent = known is not None and bool((known & ~rehearsal.labels_in(rehearsal.new)).any())
    generated = some_absent and state.memory_kind.generates
    batches = rehearsal.for_classifier(2 * rehearsal.settings.batch, table.labelled, generated)
    settings = state.config.of(ClassifierSettings)
    assert isinstance(student, Trainable)
    adam = Adam(student, "classifier", [student.classifier], rehearsal.settings.learning_rate)
    narrow = state.memory_kind.narrow
    photographs = state.config.of(AutoencoderSettings).for_photographs
    loss = ClassifierLoss(student.classifier, settings, batches, known, narrow, photographs)
    if imitating:
        loss.earlier = imitating, torch.zeros(table.labels, dtype=torch.bool, device=table.device)
    return loss.objective(adam, batches, settings.classifier_effort)
