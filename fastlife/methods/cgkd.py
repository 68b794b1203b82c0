"""CGKD (thesis algorithms 7 to 9): a teacher and a student on a stream, whose boundaries nobody gives."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlife.config import number
from fastlife.data.images import Images
from fastlife.features import extractors
from fastlife.growth.change_points import Chunk, ShortTermMemory
from fastlife.growth.check import Check, RuleSettings
from fastlife.memories.contents import Domain
from fastlife.methods.method import PHOTO_GANS, THESIS_TEACHER, Method
from fastlife.state import State
from fastlife.tasks.admission import admit
from fastlife.tasks.classifiers import classifier_objective, solver_objective
from fastlife.tasks.freezing import freeze
from fastlife.tasks.planning import StreamPart, plan
from fastlife.tasks.priors import refit_other_priors
from fastlife.tasks.pruning import prune
from fastlife.tasks.reviewing import review
from fastlife.tasks.task import Task
from fastlife.training.settings import TrainingSettings
from fastlife.training.trainer import Trainer

LONG_RUN, BURST = 1024, 10.0  # images; the most that the threshold is raised for fewer


@dataclass(frozen=True)
class CgkdSettings:
    memory: int = number(8192, 512, 10**6)
    updates_per_batch: float = number(2.5, 0.01, 10**4)


def cgkd(state: State, task: Task, trainer: Trainer) -> None:
    """The task is what the short-term memory holds."""
    check = _check(state, task.images)  # a distance from the memory to each expert
    domain = check.familiar() or state.memories.add()  # eq. 6.3
    admit(state, task, check, domain)
    part = _part(state, task, domain)
    domain.steps += part.steps
    expert, rehearsal = state.memories.holder(domain), plan(state, task, domain, part)
    schedule = "decay" if task.ends_domain else "steady"

    batches = rehearsal.for_expert(expert)
    trainer.fit_teacher_and_student(
        expert.objective(batches),  # as in eqs. 5.8 and 5.9
        state.student.objective(rehearsal.for_student()),  # eq. 6.6, with the distillation of eq. 6.5
        solver_objective(expert, rehearsal),
        schedule=schedule,
    )
    freeze(state, expert, batches)
    trainer.fit("classifier", classifier_objective(state, rehearsal), schedule=schedule)

    review(state, expert, rehearsal, task)
    prune(state, expert, task.steps, trainer)  # algorithm 8, eqs. 6.7 to 6.9
    refit_other_priors(state, expert, task)


def _chunks(state: State, stream: Iterable[Images]) -> Iterable[Chunk]:
    """Only a calibrated score has a threshold that holds for a window of the stream too."""
    settings = state.config.of(RuleSettings)

    def features(images: Images) -> Tensor:
        if settings.features == extractors.BACKBONE and images.features is not None:
            return torch.from_numpy(images.features)
        return extractors.rows(state.extractors[settings.features], images.pixels, state.device)

    threshold = settings.threshold if state.rule.keeps_features else None
    return ShortTermMemory(stream, state.config.of(CgkdSettings).memory, features, threshold)


def _check(state: State, images: Images) -> Check:
    """Real streams come in runs, such as one writer's digits. A short run has to differ more to get an expert."""
    check = state.check(images)
    if state.rule.keeps_features:
        factor = min(BURST, max(1.0, LONG_RUN / len(images)))
        check.settings = dataclasses.replace(check.settings, threshold=factor * check.settings.threshold)
    return check


def _part(state: State, task: Task, domain: Domain) -> StreamPart:
    own, training, count = state.config.of(CgkdSettings), state.config.of(TrainingSettings), len(task.images)
    usual_steps = math.ceil(own.updates_per_batch * count / training.batch)
    if task.ends_domain and training.schedule:  # the expert gets the updates that it would have had as a task
        usual_steps = max(usual_steps, training.steps_for(domain.images + count) - domain.steps)
    steps = math.ceil(task.steps * count / (task.stream_length or own.memory // 2)) if task.steps else usual_steps
    share = min(1.0, count / min(own.memory // 2, domain.images + count))  # a small chunk is topped up by replay
    return StreamPart(share, steps, usual_steps)


METHOD = Method(
    cgkd,
    for_photos=PHOTO_GANS,
    paper=THESIS_TEACHER | {
        "rule": "kiam", "check_images": 200, "memory": 5000, "updates_per_batch": 78.0,
        "latent": 200, "expert_latent": 200, "kl_weight": 0.01, "pruning": "remove", "max_experts": 10,
    },
    settings=CgkdSettings,
    check=_check,
    chunks=_chunks,
    takes_backbone=True,
)  # fmt: skip
