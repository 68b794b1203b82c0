"""GMM, the growing mixture of VAEs (thesis algorithms 2 to 4). `memories.mixture` is its test-time choice."""

import torch
from torch import Tensor

from fastlife.memories import Memory
from fastlife.memories.experts import ExpertSettings
from fastlife.memories.translator import Translator
from fastlife.methods.method import PHOTO_STUDENT, THESIS, Method
from fastlife.replay.batches import Batches
from fastlife.replay.sources import Pixels, Stored
from fastlife.state import State
from fastlife.students.augmentation import jitter
from fastlife.students.classification import ClassifierSettings
from fastlife.tasks.admission import admit
from fastlife.tasks.classifiers import classifier_objective, solver_objective
from fastlife.tasks.freezing import freeze
from fastlife.tasks.planning import plan
from fastlife.tasks.priors import refit_other_priors
from fastlife.tasks.pruning import prune
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.tasks.reviewing import review
from fastlife.tasks.task import Task
from fastlife.training.adam import Adam
from fastlife.training.objective import Losses, Objective
from fastlife.training.trainer import Trainer

PAIR_VIEWS = 128  # how often a translator may draw one pair; it would memorise a few, and then give them for any source


def gmm(state: State, task: Task, trainer: Trainer) -> None:
    paired = task.images.targets is not None
    check = state.check(task.images)  # eq. 4.3
    familiar = check.familiar()  # eqs. 4.4 and 4.5
    domain = familiar if familiar and not paired else state.memories.add()  # pairs cannot be replayed (section 4.2.4)
    admit(state, task, check, domain)
    component, rehearsal = state.memories.holder(domain), plan(state, task, domain)

    batches = rehearsal.for_expert(component)  # the task, and the component's own past
    trainer.fit_teacher_and_student(
        component.objective(batches),  # eq. 4.1
        state.student.objective(rehearsal.for_student()),  # algorithm 4: distillation from the whole mixture
        solver_objective(component, rehearsal),
    )
    freeze(state, component, batches)
    trainer.fit("classifier", classifier_objective(state, rehearsal))
    if paired:
        trainer.fit("translator", _translator_objective(state, component, task, rehearsal))  # eq. 4.7

    review(state, component, rehearsal, task)
    prune(state, component, task.steps, trainer)
    refit_other_priors(state, component, task)


def _translator_objective(state: State, component: Memory, task: Task, rehearsal: Rehearsal) -> Objective:
    """Gives the component a translator."""
    images, settings = task.images, state.config.of(ExpertSettings)
    assert images.targets is not None
    translator = component.contents.translator = Translator(state.networks, settings.width)
    adam = Adam(component.contents, "translator", [translator], settings.expert_learning_rate)
    augment, size = state.config.of(ClassifierSettings).augment, max(8, rehearsal.settings.batch // 4)
    side_by_side = torch.cat([torch.as_tensor(images.pixels), torch.as_tensor(images.targets)], 3)
    pairs = Stored(Pixels(side_by_side, state.device), torch.arange(len(images)), torch.zeros(len(images)))
    batches = Batches([(pairs, size)], rehearsal.table, rehearsal.steps, rehearsal.pace)

    def step(progress: Tensor) -> Losses:
        source, target = jitter(batches().images, augment).chunk(2, 1)  # one jitter for both
        loss = translator.loss(source, target)
        adam.minimise(loss)
        return {"translator": loss}

    effort = PAIR_VIEWS * len(images) / (size * rehearsal.usual_steps) if state.config.private else 1.0
    return Objective(step, [adam], batches, min(1.0, effort))


METHOD = Method(
    gmm,
    defaults={"expert": "vae", "solvers": True, "expert_learning_rate": 2e-3},
    for_photos=PHOTO_STUDENT,
    paper=THESIS | {"rule": "elbo", "shared_trunk": True},
    translates=True,
    takes_backbone=True,
)
