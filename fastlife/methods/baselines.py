"""The baselines: the same student with no replay, with one expert for everything, or with stored images."""

import torch

from fastlife.memories import reservoir
from fastlife.methods.dts import dts
from fastlife.methods.method import PHOTO_STUDENT, PHOTOS, Method
from fastlife.state import MethodParts, State
from fastlife.tasks.admission import Data, admit
from fastlife.tasks.classifiers import classifier_objective
from fastlife.tasks.planning import plan
from fastlife.tasks.priors import refit_other_priors
from fastlife.tasks.reviewing import review
from fastlife.tasks.task import Task
from fastlife.training.trainer import Trainer


def experience_replay(state: State, task: Task, trainer: Trainer) -> None:
    check = state.check(task.images)
    domain = check.familiar() or state.memories.add()
    admit(state, task, check, domain)
    memory, rehearsal = state.memories.holder(domain), plan(state, task, domain)
    assert isinstance(memory, reservoir.Reservoir) and rehearsal.data is not None

    trainer.fit("teacher and student", state.student.objective(rehearsal.for_student()))
    trainer.fit("classifier", classifier_objective(state, rehearsal))
    indices, rows = _with_rows(rehearsal.data)
    memory.offer(torch.as_tensor(task.images.pixels)[indices], rehearsal.table.id[rows])
    reservoir.trim(reservoir.reservoirs(list(state.memories)), state.config.of(reservoir.ReservoirSettings).reservoir)

    review(state, memory, rehearsal, task)
    refit_other_priors(state, memory, task)


def _with_rows(data: Data) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices of the task's own images that any network has drawn, and their rows in the table."""
    rows = torch.full((len(data.shown.pixels),), -1)
    for stored in (data.for_student, data.for_classifiers):
        rows[stored.indices.cpu()] = stored.rows.cpu()
    indices = (rows[: len(data.images)] >= 0).nonzero()[:, 0]
    return indices, rows[indices]


STORING = MethodParts(reservoir.Reservoir)
FINETUNE = Method(dts, defaults={"expert": "none"}, for_photos=PHOTO_STUDENT)
LTS = Method(dts, defaults={"rule": "never"}, for_photos=PHOTOS)
RESERVOIR = Method(experience_replay, defaults={"expert": "none"}, for_photos=PHOTO_STUDENT, parts=STORING)
JOINT = Method(
    experience_replay, defaults={"expert": "none", "reservoir": 10**7}, for_photos=PHOTO_STUDENT, parts=STORING
)
