"""The last use of a task's images."""

from fastlife.memories import Memory
from fastlife.privacy import memorisation
from fastlife.state import State, evaluating
from fastlife.tasks.priors import fit_priors
from fastlife.tasks.recognising import measure_classifier, remember_features
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.tasks.task import Task


def review(state: State, memory: Memory, rehearsal: Rehearsal, task: Task) -> None:
    """Measures the accuracy and the gap of docs/privacy.md, and fits the memory's prior."""
    assert rehearsal.data is not None
    student, log = state.student, task.log
    if state.backbone:
        remember_features(state, task)
    else:
        measure_classifier(state, task, rehearsal.data.untaught)
    fit_priors(state, [memory], log, rehearsal.data.for_generators)
    with evaluating():
        gap = memorisation.gap(lambda x: student.decoder(student.encode(x)), rehearsal.data.shown, state.device)
    if gap:
        log.record["memorisation"] = {**gap, "extra_steps": max(0, rehearsal.steps - rehearsal.usual_steps)}
