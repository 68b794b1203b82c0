"""A student whose decoder is told the expert, the label or both (thesis eq. 5.17, LGAA and CYCLE-CVAE)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastlife.config import Config
from fastlife.errors import InputError
from fastlife.nn import Networks
from fastlife.nn.codes import CODE, code, one_hot
from fastlife.replay.batches import Batches
from fastlife.students.autoencoder import Autoencoder, AutoencoderSettings, losses
from fastlife.students.classification import ClassifierLoss
from fastlife.students.protocol import Student
from fastlife.training.adam import minimise
from fastlife.training.objective import Losses, Objective
from fastlife.training.vae import gumbel


@dataclass(frozen=True)
class ConditionalSettings(AutoencoderSettings):
    decoder_sees_expert: bool = False
    decoder_sees_label: bool = False
    gumbel: bool = False  # in training too, the decoder reads guesses in place of the truth


class ConditionalAutoencoder(Autoencoder):
    """Its latent is z, then the expert's code, then the label as a one-hot row."""

    Settings: ClassVar[type] = ConditionalSettings
    codes: Tensor  # [expert ids, CODE]

    def __init__(self, config: Config, networks: Networks) -> None:
        settings = config.of(ConditionalSettings)
        code_width = CODE if settings.decoder_sees_expert else 0
        super().__init__(config, networks, code_width)
        self.sees_expert, self.relaxed = settings.decoder_sees_expert, settings.gumbel
        self.wants_label = settings.decoder_sees_label
        self.first_label = self.z_width + code_width  # its column in the latent
        self.labels = 0  # that the decoder sees
        self.register_buffer("codes", torch.empty(0, CODE))

    @property
    def latent_width(self) -> int:
        return self.first_label + self.labels

    @property
    def trains_classifier(self) -> bool:
        return bool(self.labels) and self.relaxed

    @property
    def reads_labels(self) -> bool:
        return self.wants_label

    def add_expert(self, expert: int) -> None:
        super().add_expert(expert)
        self.codes = torch.cat([self.codes, code(expert)[None].to(self.codes)])

    def grow(self, experts: int, labels: int) -> None:
        super().grow(experts, labels)
        self.labels = labels if self.wants_label else 0
        self.decoder.grow_inputs(self.latent_width)
        self.prior.widen(self.latent_width)

    @torch.no_grad()
    def ignore(self, labels: list[int]) -> None:
        """Their weights are never trained, so they must not disturb the decoder."""
        if self.labels:
            self.decoder.get_parameter("layers.0.weight")[:, self.first_label :][:, labels] = 0

    def logits(self, images: Tensor) -> Tensor:
        assert self.classifier is not None
        return self.classifier(images)

    def conditioned(self, z: Tensor, expert: Tensor, label: Tensor) -> Tensor:
        """The latent for a known expert and label."""
        parts = [z]
        if self.sees_expert:
            parts.append(self.codes[expert])
        if self.labels:
            parts.append(one_hot(label, self.labels))
        return torch.cat(parts, 1)

    def encode(self, images: Tensor, sampled: bool = False) -> Tensor:
        """The expert and the label are inferred."""
        z = super().encode(images, sampled)
        parts = [z]
        if self.sees_expert:
            parts.append(self.expert_head(z).softmax(1) @ self.codes)
        if self.labels:
            parts.append(self.logits(images).softmax(1))
        return torch.cat(parts, 1)

    def experts_differ(self) -> bool:
        return self.sees_expert or super().experts_differ()

    def decoder_input(self, images: Tensor, z: Tensor, expert: Tensor, label: Tensor | None) -> tuple[Tensor, Tensor]:
        _, loss = super().decoder_input(images, z, expert, label)
        if label is not None and not self.relaxed:
            return self.conditioned(z, expert, label), loss
        parts = [z]
        if self.sees_expert and self.relaxed:
            guess, divergence = gumbel(self.expert_head(z))
            parts.append((guess @ self.codes).float())
            loss = loss if self.settings.disentangle else loss + divergence  # eq. 3.20 has no such term
        elif self.sees_expert:
            parts.append(self.codes[expert])
        if self.labels:
            guess, divergence = gumbel(self.logits(images))
            parts.append(guess)
            loss = loss + divergence
        return torch.cat(parts, 1), loss

    def objective(self, batches: Batches) -> Objective:
        """Eq. 5.17, and eq. 5.16 too where the decoder reads the classifier's guesses."""
        table, classifiers = batches.table, [self.classifier] if self.classifier and self.trains_classifier else []
        classifier_losses = [ClassifierLoss(network, self.classifier_settings, batches) for network in classifiers]
        optimisers = self.optimisers(*classifiers)

        def step(progress: Tensor) -> Losses:
            images, rows = batches()
            label = table.label_of(rows)
            fit = self.elbo(self.varied(images), table.expert_of(rows), label, progress)
            loss = fit.loss.mean()
            for classifier_loss in classifier_losses:
                loss = loss + classifier_loss(images, label)
            minimise(loss, optimisers)
            return losses(loss, fit, batches)

        return Objective(step, optimisers, batches)


def conditional(student: Student, method: str) -> ConditionalAutoencoder:
    if not isinstance(student, ConditionalAutoencoder):
        raise InputError(f"{method} needs the student conditional; leave the setting student out")
    return student
