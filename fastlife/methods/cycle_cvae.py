"""CYCLE-CVAE (Huang, Tang, Zhou and Yang): a conditional VAE that grows a decoder column for each class."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastlife.data.images import Images
from fastlife.errors import InputError
from fastlife.methods.learner import PRIOR_IMAGES
from fastlife.methods.lesson import Lesson
from fastlife.methods.snapshot import SelfReplaying
from fastlife.parts.batches import Batch, Draw, joined
from fastlife.parts.experts import BETAS
from fastlife.parts.student import Fit
from fastlife.parts.vae import reconstruction_error
from fastlife.training.graphs import Losses
from fastlife.training.loop import Job

HOLD = 16  # the weight that makes a latent keep its picture, so that memories do not blur from task to task


class CycleCvae(SelfReplaying):
    def require_suitable(self, images: Images) -> None:
        super().require_suitable(images)
        if images.labels is None or None in images.labels:
            raise InputError(
                f"cycle-cvae needs a label for every image, and {images.name} lacks some; learn with labels"
            )

    def generative_jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        assert lesson.data is not None
        c, student, table, real = self.config, self.student, lesson.table, lesson.data.for_student
        memory = self.replay(lesson.old * ~lesson.rare)
        memory_weight = c.memory_weight * (1 / lesson.new_share(lesson.floor) - 1)  # the old share over the new
        adam = lesson.optimise(
            "student",
            [student.encoder, student.decoder, student.expert_head],
            lesson.student_pace * c.learning_rate,
            BETAS,
        )

        def elbo(batch: Batch) -> Fit:
            return student.fit(
                batch.images, table.expert[batch.modes], table.label[batch.modes], self.backend, lesson.progress
            )

        def step() -> Losses:
            batch = real(c.batch)
            latent, recalled = memory.recall(c.student_batch) if memory else (None, None)
            fit, new = elbo(joined([batch, recalled] if recalled else [batch])), len(batch.images)
            loss = fit.loss[:new].mean()  # eq. 8
            loss = loss + c.cycle_weight * elbo(Batch(fit.output.detach()[:new], batch.modes)).loss.mean()  # eq. 10
            if recalled:
                loss = loss + memory_weight * fit.loss[new:].mean()  # eq. 9
            if recalled and latent is not None and c.distil:
                drift = reconstruction_error(student.decode(latent, self.backend), recalled.images)
                loss = loss + HOLD * c.distil * drift.mean()
            adam.minimise(loss)  # eq. 11
            return {"student": loss, "mse": fit.error[:new].mean()}

        yield "student", lesson.job(step)
        self.remember(lesson, *self.posterior_sample(lesson) if c.kl_weight < 1 else ())

    def posterior_sample(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """Below a KL weight of 1 the real images' latents are not standard normal."""
        assert lesson.data is not None
        real = lesson.data.for_generators

        def source(weights: Tensor) -> Draw:  # a label that comes again keeps its past
            return lambda count: lesson.mixture(real, count, weights > 0)[0]()

        with self.using():
            batches = self.covering(source, lesson.new * ~lesson.rare, 2 * PRIOR_IMAGES)
            pairs = [
                (self.student.encode(x, self.backend, sampled=True)[:, : self.config.latent], modes)
                for x, modes in batches
            ]
        return torch.cat([z for z, _ in pairs]), torch.cat([modes for _, modes in pairs])
