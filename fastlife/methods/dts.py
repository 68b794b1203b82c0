"""D-TS, the dynamic teacher and student (thesis algorithms 5 and 6)."""

from fastlife.methods.method import PHOTOS, THESIS_TEACHER, Method
from fastlife.state import State
from fastlife.tasks.admission import admit
from fastlife.tasks.classifiers import classifier_objective, solver_objective
from fastlife.tasks.freezing import freeze
from fastlife.tasks.planning import plan
from fastlife.tasks.priors import refit_other_priors
from fastlife.tasks.pruning import prune
from fastlife.tasks.reviewing import review
from fastlife.tasks.task import Task
from fastlife.training.trainer import Trainer


def dts(state: State, task: Task, trainer: Trainer) -> None:
    check = state.check(task.images)  # eq. 5.4 or 5.5: a score against each expert
    domain = check.familiar() or state.memories.add()  # eqs. 5.6 and 5.7: reuse the nearest, or grow
    admit(state, task, check, domain)
    expert, rehearsal = state.memories.holder(domain), plan(state, task, domain)

    batches = rehearsal.for_expert(expert)  # the task, and the expert's own past
    trainer.fit_teacher_and_student(
        expert.objective(batches),  # eqs. 5.8 and 5.9
        state.student.objective(rehearsal.for_student()),  # eq. 5.13 or 5.17, on the task and every expert's past
        solver_objective(expert, rehearsal),  # eq. 5.14
    )
    freeze(state, expert, batches)
    trainer.fit("classifier", classifier_objective(state, rehearsal))  # eq. 5.16

    review(state, expert, rehearsal, task)
    prune(state, expert, task.steps, trainer)
    refit_other_priors(state, expert, task)


METHOD = Method(
    dts,
    for_photos=PHOTOS,
    paper=THESIS_TEACHER
    | {"rule": "kfd", "prior": "index", "decoder_sees_expert": True, "decoder_sees_label": True, "gumbel": True},
    takes_backbone=True,
)
