"""LGAA (thesis algorithm 1): one generator, trained in turn as a GAN and as a VAE's decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastlife.config import Config, number
from fastlife.memories.frozen_decoder import FrozenDecoder, remember_standard_normal
from fastlife.memories.gan import GAN_BETAS, Adversaries, GanSettings
from fastlife.methods.method import THESIS, Method
from fastlife.nn import Networks
from fastlife.nn.codes import CODE
from fastlife.replay.batches import Batches
from fastlife.replay.table import UNLABELLED
from fastlife.state import MethodParts, State
from fastlife.students.autoencoder import losses
from fastlife.students.classification import ClassifierLoss
from fastlife.students.conditional import ConditionalAutoencoder, conditional
from fastlife.tasks.admission import admit
from fastlife.tasks.classifiers import classifier_objective
from fastlife.tasks.planning import plan
from fastlife.tasks.priors import refit_other_priors
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.tasks.reviewing import review
from fastlife.tasks.task import Task
from fastlife.training import draws
from fastlife.training.adam import Adam, Trainable, minimise
from fastlife.training.objective import Losses, Objective
from fastlife.training.trainer import Trainer


@dataclass(frozen=True)
class LgaaSettings(GanSettings):
    unlabelled_weight: float = number(1.0, 0, 1e4)


class Critic(Trainable):
    """Its output is projected on the codes of an image's domain and label."""

    def __init__(self, config: Config, networks: Networks) -> None:
        super().__init__(networks.backend)
        self.critic = networks.critic(config.of(GanSettings).width, 2 * CODE)


def lgaa(state: State, task: Task, trainer: Trainer) -> None:
    check = state.check(task.images)
    domain = check.familiar() or state.memories.add()  # a new value of the domain variable, and no new network
    admit(state, task, check, domain)
    memory, rehearsal = state.memories.holder(domain), plan(state, task, domain, labelled_alone=True)
    student, semi_supervised = conditional(state.student, "lgaa"), _partly_labelled(rehearsal)

    if rehearsal.data and rehearsal.data.for_student:
        # Replay comes from a frozen copy of the generator (section 3.3.4).
        trainer.fit("generator", _wake_and_dream(state, student, rehearsal, semi_supervised))
        if semi_supervised:
            _move_weight_to_guessed_labels(rehearsal)
        remember_standard_normal(student, rehearsal.table, memory.contents.id)
    trainer.fit("classifier", classifier_objective(state, rehearsal, trained=semi_supervised))  # eq. 3.11

    review(state, memory, rehearsal, task)
    refit_other_priors(state, memory, task)


def _wake_and_dream(state: State, student: ConditionalAutoencoder, rehearsal: Rehearsal, semi: bool) -> Objective:
    """One step of algorithm 1. With `semi`, some of the task's images have no label."""
    assert rehearsal.data is not None and isinstance(state.method_module, Critic)
    s, training, table, data = state.config.of(LgaaSettings), rehearsal.settings, rehearsal.table, rehearsal.data
    has_no_label = table.label == UNLABELLED
    everything = rehearsal.mixture(data.for_generators, training.batch, floor=rehearsal.floor)
    labelled = rehearsal.for_student(~has_no_label if semi else None)
    unlabelled = data.for_student.among(has_no_label)
    examples = rehearsal.for_classifier(training.student_batch, table.labelled) if semi else None
    row_of_label = _row_of_each_label(rehearsal)

    classifiers = [student.classifier] if student.classifier and (semi or student.trains_classifier) else []
    classifier_losses = [ClassifierLoss(network, student.classifier_settings, labelled) for network in classifiers]
    pace, critic = rehearsal.student_pace, state.method_module.critic
    decoder_adam = Adam(student, "decoder", [student.decoder], pace * training.learning_rate)
    inference_adam = Adam(
        student, "student", [student.encoder, student.expert_head, *classifiers], pace * training.learning_rate
    )
    generator_adam = Adam(
        student, "generator", [student.decoder], pace * s.expert_learning_rate, GAN_BETAS, decoder_adam
    )
    critic_adam = Adam(state.method_module, "critic", [critic], s.critic_learning_rate, GAN_BETAS)
    adversaries = Adversaries(critic, s, generator_adam, critic_adam)

    def wake() -> Losses:
        """Eqs. 3.12 and 3.13, or 3.17 and 3.18."""
        real, rows = everything()
        if semi:
            with torch.no_grad():
                guessed = row_of_label[student.logits(real).argmax(1)]
                rows = torch.where(table.label_of(rows) == UNLABELLED, guessed, rows)
        expert = table.expert_of(rows)
        noise = draws.normal(training.batch, student.z_width, real.device)
        fake = student.decoder(student.conditioned(noise, expert, table.label_of(rows)))
        domain_code = student.codes[expert if s.conditional else torch.zeros_like(expert)]
        return adversaries.update(real, fake, torch.cat([domain_code, table.code_of(rows)], 1) / 2)

    def dream(progress: Tensor) -> Losses:
        batch = labelled()
        images = student.varied(batch.images)
        fit = student.elbo(images, table.expert_of(batch.rows), table.label_of(batch.rows), progress)
        loss = fit.loss.mean()  # eq. 3.14, 3.19 or 3.20
        for classifier_loss in classifier_losses:
            images, rows = examples() if examples else batch
            loss = loss + training.student_batch * classifier_loss(images, table.label_of(rows))  # eq. 3.11
        if semi:
            images, rows = unlabelled(training.student_batch)
            guessing = student.elbo(student.varied(images), table.expert_of(rows), None, progress)  # eq. 3.15
            loss = loss + s.unlabelled_weight * guessing.loss.mean()  # eq. 3.16
        minimise(loss, [decoder_adam, inference_adam])
        return losses(loss, fit, labelled)

    feed = Batches([*everything.parts, *labelled.parts], table, rehearsal.steps, rehearsal.pace)
    optimisers = [decoder_adam, inference_adam, generator_adam, critic_adam]
    return Objective(lambda progress: wake() | dream(progress), optimisers, feed)


def _partly_labelled(rehearsal: Rehearsal) -> bool:
    labels = rehearsal.table.label[rehearsal.new * ~rehearsal.table.rare > 0]
    return bool((labels >= 0).any() and (labels == UNLABELLED).any())


def _row_of_each_label(rehearsal: Rehearsal) -> Tensor:
    """[labels] its row in this task, or the task's first row for a label that the task lacks."""
    table = rehearsal.table
    present = (rehearsal.new * table.labelled * ~table.rare).nonzero()[:, 0]
    rows = torch.full((table.labels,), int(rehearsal.new.nonzero()[0]))
    rows[table.label[present]] = present
    return rows.to(table.device)


def _move_weight_to_guessed_labels(rehearsal: Rehearsal) -> None:
    """The decoder has learnt the unlabelled images under their guessed labels, and replays them so."""
    table = rehearsal.table
    taught = rehearsal.new * ~table.rare
    named = taught * (table.label != UNLABELLED)
    changes = named * taught.sum() / named.sum() - taught
    for cluster, change in zip(table.clusters, changes.tolist(), strict=True):
        cluster.weight = max(0.0, cluster.weight + change)


METHOD = Method(
    lgaa,
    defaults={
        "expert": "none", "student": "conditional", "decoder_sees_expert": True, "decoder_sees_label": True,
        "prior": "zero", "kl_weight": 0.5,
    },
    paper=THESIS | {
        "rule": "always", "latent": 256, "gumbel": True, "student_batch": 64, "conditional": False,
        "learning_rate": 1e-3, "expert_learning_rate": 1e-3, "critic_learning_rate": 1e-3,
    },
    settings=LgaaSettings,
    parts=MethodParts(FrozenDecoder, Critic),
)  # fmt: skip
