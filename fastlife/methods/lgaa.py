"""LGAA (thesis algorithm 1): one generator, trained in turn as a GAN and as a VAE's decoder."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastlife.methods.lesson import Lesson
from fastlife.methods.snapshot import SelfReplaying
from fastlife.nn import family
from fastlife.parts.batches import Batch
from fastlife.parts.experts import BETAS, CODE, GAN_BETAS, gan_step
from fastlife.parts.privacy import UNLABELLED
from fastlife.training import distributed
from fastlife.training.graphs import Losses
from fastlife.training.loop import Job


class Lgaa(SelfReplaying):
    draws_labelled_alone = True

    def own_modules(self) -> dict[str, nn.Module]:
        c = self.config
        return {"critic": family(c.network).reader(c.size, c.channels, c.width, 2 * CODE)}

    def joint_classifier(self, lesson: Lesson) -> Any:
        if self.student.classifier is not None and _partly_labelled(lesson):
            return self.classifier_loss(lesson, self.student.classifier)
        return super().joint_classifier(lesson)

    def generative_jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        assert lesson.data is not None
        c, student, table, critic = self.config, self.student, lesson.table, self.modules["critic"]
        classify = self.joint_classifier(lesson)
        real, nameless = lesson.data.for_student, table.label.cpu() == UNLABELLED
        unlabelled = real.among(nameless) if _partly_labelled(lesson) else None
        everything, _ = lesson.mixture(lesson.data.for_generators, c.batch, floor=lesson.floor)
        known, new = lesson.mixture(real, c.student_batch, ~nameless if unlabelled else None, lesson.floor)
        examples = lesson.examples(c.student_batch, lesson.labelled)[0] if unlabelled else None
        guessed = _mode_of_each_label(lesson, len(self.labels))

        pace = lesson.student_pace
        decoder = lesson.optimise("decoder", [student.decoder], pace * c.learning_rate, BETAS)
        readers = [student.encoder, student.expert_head, student.classifier if classify else None]
        inference = lesson.optimise("student", readers, pace * c.learning_rate, BETAS)
        generator = lesson.optimise(
            "generator", [student.decoder], pace * c.expert_learning_rate, GAN_BETAS, beside=decoder
        )
        adversaries = generator, lesson.optimise("critic", [critic], c.critic_learning_rate, GAN_BETAS)

        def adversarial(images: Tensor, modes: Tensor) -> Losses:  # eqs. 3.12 and 3.13, or 3.17 and 3.18
            if unlabelled:
                with torch.no_grad():
                    modes = torch.where(
                        table.label[modes] == UNLABELLED, guessed[student.logits(images, self.backend).argmax(1)], modes
                    )
            expert = table.expert[modes]
            inputs = student.conditioned(student.noise(c.batch), expert, table.label[modes])
            condition = torch.cat([student.codes[expert * c.conditional], table.code[modes]], 1) / 2
            return gan_step(student.decoder, critic, adversaries, inputs, images, condition, c.penalty, self.backend)

        def elbo(batch: Batch, label: Tensor | None) -> Any:  # eq. 3.14, 3.15, 3.19 or 3.20
            return student.fit(batch.images, table.expert[batch.modes], label, self.backend, lesson.progress)

        def step() -> Losses:
            losses, batch = adversarial(*everything()), known()
            fit = elbo(batch, table.label[batch.modes])
            loss = fit.loss.mean()
            if classify:
                images, modes = examples() if examples else batch
                loss = loss + c.student_batch * classify(images, table.label[modes])  # eq. 3.11
            if unlabelled:
                loss = loss + c.unlabelled_weight * elbo(unlabelled(c.student_batch), None).loss.mean()  # eq. 3.16
            gradients = torch.autograd.grad(loss, decoder.parameters + inference.parameters, materialize_grads=True)
            decoder.apply(gradients[: len(decoder.parameters)])
            inference.apply(gradients[len(decoder.parameters) :])
            return losses | {"student": loss, "mse": fit.error[: new // distributed.world()].mean()}

        yield "generator", lesson.job(step)
        if unlabelled:  # the decoder has learnt those images under their guessed labels, and replays them so
            taught = lesson.new * ~lesson.rare
            named = taught * ~nameless
            changes = named * taught.sum() / named.sum() - taught
            for mode, change in zip(self.teacher.modes, changes.tolist(), strict=True):
                mode.weight = max(0.0, mode.weight + change)
        self.remember(lesson)  # the adversarial step has trained the decoder on the standard normal


def _partly_labelled(lesson: Lesson) -> bool:
    labels = lesson.table.label.cpu()[lesson.new * ~lesson.rare > 0]
    return bool((labels >= 0).any() and (labels == UNLABELLED).any())


def _mode_of_each_label(lesson: Lesson, labels: int) -> Tensor:
    """[labels] its mode in this task, or the task's first mode for a label that the task lacks."""
    present = (lesson.new * lesson.labelled * ~lesson.rare).nonzero()[:, 0].to(lesson.table.label.device)
    return lesson.table.label.new_full((labels,), int(lesson.new.nonzero()[0])).index_put_(
        (lesson.table.label[present],), present
    )
