"""CYCLE-CVAE (Huang, Tang, Zhou and Yang): a conditional VAE that grows a decoder column for each class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastlife.config import number
from fastlife.memories import Memory
from fastlife.memories.frozen_decoder import FrozenDecoder, remember, remember_standard_normal
from fastlife.methods.method import THESIS, Method
from fastlife.replay.batches import Batches, joined
from fastlife.replay.sources import Generated, Source, Stored
from fastlife.replay.table import Batch
from fastlife.state import MethodParts, State, evaluating
from fastlife.students.autoencoder import losses
from fastlife.students.conditional import ConditionalAutoencoder, conditional
from fastlife.students.protocol import Fit
from fastlife.tasks.admission import admit
from fastlife.tasks.classifiers import classifier_objective
from fastlife.tasks.planning import plan
from fastlife.tasks.priors import PRIOR_IMAGES, covering, refit_other_priors
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.tasks.reviewing import review
from fastlife.tasks.task import Task
from fastlife.training.adam import minimise
from fastlife.training.objective import Losses, Objective
from fastlife.training.trainer import Trainer
from fastlife.training.vae import reconstruction_error

HOLD = 16  # the weight that makes a latent keep its picture, so that memories do not blur from task to task


@dataclass(frozen=True)
class CycleSettings:
    cycle_weight: float = number(1.0, 0, 1e4)
    memory_weight: float = number(1.0, 0, 1e4)


def cycle_cvae(state: State, task: Task, trainer: Trainer) -> None:
    check = state.check(task.images)
    domain = check.familiar() or state.memories.add()
    admit(state, task, check, domain)
    memory = state.memories.holder(domain)
    rehearsal = plan(state, task, domain)  # the decoder grows a column for each new class
    student = conditional(state.student, "cycle-cvae")

    if rehearsal.data and rehearsal.data.for_student:
        trainer.fit("student", _objective(state, student, rehearsal, rehearsal.data.for_student))  # eqs. 8 to 11
        _remember(student, memory, rehearsal, rehearsal.data.for_generators)
    trainer.fit("classifier", classifier_objective(state, rehearsal))

    review(state, memory, rehearsal, task)
    refit_other_priors(state, memory, task)


def _objective(state: State, student: ConditionalAutoencoder, rehearsal: Rehearsal, real: Stored) -> Objective:
    s, training, table = state.config.of(CycleSettings), rehearsal.settings, rehearsal.table
    batches = Batches([(real, training.batch)], table, rehearsal.steps, rehearsal.pace * rehearsal.student_pace)
    batches.new = training.batch
    past = rehearsal.replay.of(rehearsal.old * ~table.rare)  # the decoder as it is now, frozen
    past_weight = s.memory_weight * (1 / rehearsal.new_share(rehearsal.floor) - 1)  # the old share over the new
    hold_weight = HOLD * student.classifier_settings.distil
    optimisers = student.optimisers()

    def step(progress: Tensor) -> Losses:
        def elbo(batch: Batch) -> Fit:
            return student.elbo(batch.images, table.expert_of(batch.rows), table.label_of(batch.rows), progress)

        batch, new = batches(), batches.new_here
        latent, recalled = past.with_latents(training.student_batch) if isinstance(past, Generated) else (None, None)
        batch = Batch(student.varied(batch.images), batch.rows)
        fit = elbo(joined([batch, recalled] if recalled else [batch]))
        loss = fit.loss[:new].mean()  # eq. 8
        loss = loss + s.cycle_weight * elbo(Batch(fit.output.detach()[:new], batch.rows)).loss.mean()  # eq. 10
        if recalled:
            loss = loss + past_weight * fit.loss[new:].mean()  # eq. 9
        if recalled and hold_weight:
            loss = loss + hold_weight * reconstruction_error(student.decoder(latent), recalled.images).mean()
        minimise(loss, optimisers)  # eq. 11
        return losses(loss, fit, batches)

    return Objective(step, optimisers, batches)


def _remember(student: ConditionalAutoencoder, memory: Memory, rehearsal: Rehearsal, real: Stored) -> None:
    """Fits the prior of the task's classes. Below a KL weight of 1, their latents are not standard normal."""
    table = rehearsal.table
    if student.settings.kl_weight >= 1:
        remember_standard_normal(student, table, memory.contents.id)
        return

    def source_of(weights: Tensor) -> Source:
        return _WithItsPast(rehearsal, real, weights > 0)

    z, rows = [], []
    with evaluating():
        for batch in covering(source_of, rehearsal.new * ~table.rare, 2 * PRIOR_IMAGES, table, rehearsal.config.size):
            z.append(student.encode(batch.images, sampled=True)[:, : student.z_width])
            rows.append(batch.rows)
    remember(student, table, torch.cat(z), torch.cat(rows))


@dataclass
class _WithItsPast:
    """The task's images of the wanted rows, and the replay of those whose label has come before."""

    rehearsal: Rehearsal
    real: Stored
    wanted: Tensor
    capturable = False

    def __call__(self, count: int) -> Batch:
        return self.rehearsal.mixture(self.real, count, self.wanted)()


METHOD = Method(
    cycle_cvae,
    defaults={
        "expert": "none", "student": "conditional", "decoder_sees_label": True, "prior": "zero", "latent": 32,
        "cycle_weight": 0.1, "student_batch": 64, "distil": 0.5,
    },
    paper=THESIS | {
        "network": "mlp", "student_width": 32, "latent": 2, "likelihood": "bernoulli", "learning_rate": 1e-3,
        "cycle_weight": 1.0, "kl_weight": 4.0,
    },
    settings=CycleSettings,
    parts=MethodParts(FrozenDecoder),
    needs_labels=True,
)  # fmt: skip
