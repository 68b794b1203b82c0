"""D-TS, the dynamic teacher and student (thesis algorithms 5 and 6)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastlife.methods.learner import PRIOR_IMAGES, Learner, Record, Session
from fastlife.methods.lesson import Lesson
from fastlife.parts.batches import Batch, Real
from fastlife.parts.classifying import ClassifierLoss, margins
from fastlife.parts.echo import Echo
from fastlife.parts.experts import BETAS
from fastlife.training import distributed
from fastlife.training.graphs import Losses, Step, in_parallel
from fastlife.training.loop import Job


class Dts(Learner):
    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        if lesson.data and lesson.data.for_student:
            yield from self.generative_jobs(lesson)
        else:  # a handful of familiar images
            for step in self.solver_steps(lesson):
                yield "teacher and student", lesson.job(step)
        yield from self.classifier_jobs(lesson)

    def generative_jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        """The expert with its solver and, unless experts are being merged, the student."""
        own = lesson.table.expert.cpu() == lesson.expert
        real = lesson.data.for_generators if lesson.data else None
        draw, _ = lesson.mixture(real, self.config.batch, own)  # a reused expert replays itself
        parts = list(self.expert_steps(lesson, draw))
        parts += [self.student_step(lesson, lesson.data.for_student)] if lesson.data else []
        parts += self.solver_steps(lesson)
        yield "teacher and student", lesson.job(lambda: in_parallel(self.device, *parts))
        self.settle(lesson, draw)

    def expert_steps(self, lesson: Lesson, draw: Callable[[], Batch]) -> Iterator[Step]:
        """Eqs. 5.8 and 5.9, or the VAE loss, as the kind of expert has it."""
        expert = self.teacher[lesson.expert]
        update = expert.trainer(lambda name, *rest: lesson.optimise(f"{name}@{lesson.expert}", *rest), self.backend)

        def step() -> Losses:
            assert update is not None
            images, modes = draw()
            return update(images, lesson.table.code[modes])

        if update is not None:
            yield step

    def settle(self, lesson: Lesson, draw: Callable[[], Batch]) -> None:
        """Fits what the trained expert and its echo are sampled from."""
        c, expert = self.config, self.teacher[lesson.expert]
        with self.using():
            batches = [draw() for _ in range(max(1, 2 * PRIOR_IMAGES * 32 // c.size // c.batch))]
            expert.settle(((x, lesson.table.code[modes]) for x, modes in batches), self.backend)
            if c.echo and expert.sampler() and not (c.decoder_sees_expert or c.decoder_sees_label):
                expert.echo = echo = Echo(self.student.decoder, c.latent).to(self.device)
                latents = torch.cat([self.student.encode(x, self.backend) for x, _ in batches])
                echo.fit(latents, torch.cat([modes for _, modes in batches]), self.teacher.latents)

    def solver_steps(self, lesson: Lesson) -> Iterator[Step]:
        """Eq. 5.14."""
        solver, taught = self.teacher[lesson.expert].solver, lesson.new if lesson.data else lesson.old
        if solver is not None and (taught * lesson.labelled).any():
            own = lesson.table.expert.cpu() == lesson.expert
            yield self.classifier_step(lesson, f"solver@{lesson.expert}", solver, own & lesson.labelled)

    def student_step(self, lesson: Lesson, real: Real) -> Step:
        """Eq. 5.13, or eqs. 5.16 and 5.17 where the decoder reads the classifier's relaxed output."""
        c, student, table = self.config, self.student, lesson.table
        draw, new = lesson.mixture(real, c.student_batch, floor=lesson.floor, echo=c.echo)
        classify = self.joint_classifier(lesson)
        networks = [student.encoder, student.decoder, student.expert_head, student.classifier if classify else None]
        adam = lesson.optimise("student", networks, lesson.student_pace * c.learning_rate, BETAS)

        def step() -> Losses:
            images, modes = draw()
            label = table.label[modes] if student.sees_label else None
            fit = student.fit(images, table.expert[modes], label, self.backend, lesson.progress)
            loss = fit.loss.mean() + classify(images, label) if classify else fit.loss.mean()
            adam.minimise(loss)
            return {"student": loss, "mse": fit.error[: new // distributed.world()].mean()}

        return step

    def classifier_loss(
        self, lesson: Lesson, network: torch.nn.Module, known: torch.Tensor | None = None
    ) -> ClassifierLoss:
        lead = margins(self.teacher.label_counts(len(self.labels)), lesson.steps).to(self.device)
        return ClassifierLoss(network, self.config, self.backend, lead, known)

    def joint_classifier(self, lesson: Lesson) -> Any:
        """The classifier's loss, where it trains with the student. Otherwise it has a job of its own."""
        if self.student.classifier is None or not (self.student.sees_label and self.config.gumbel):
            return None
        return self.classifier_loss(lesson, self.student.classifier)

    def classifier_jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        """Eq. 5.16, once the expert can generate the new classes."""
        network = self.student.classifier
        untaught = lesson.rare if self.joint_classifier(lesson) else lesson.labelled
        if network is not None and (lesson.new * untaught).any():
            step = self.classifier_step(lesson, "classifier", network, lesson.labelled)
            yield "classifier", lesson.job(step, self.config.classifier_effort)

    def classifier_step(self, lesson: Lesson, name: str, network: torch.nn.Module, wanted: torch.Tensor) -> Step:
        c, label = self.config, lesson.table.label
        known, present = (lesson.labels_in(weights * wanted) for weights in (lesson.old, lesson.new))
        # Where only the new classes have real images, sharpness would give them away: generate those too.
        generate = name == "classifier" and bool((known & ~present).any()) and self.generates
        draw, new = lesson.examples(2 * c.batch, wanted, generate)
        loss_of = self.classifier_loss(lesson, network, known.to(self.device))
        adam = lesson.optimise(name, [network], c.learning_rate, BETAS)

        def step() -> Losses:
            images, modes = draw()
            loss = loss_of(images, label[modes], len(images) - new // distributed.world())
            adam.minimise(loss)
            return {name.partition("@")[0]: loss}

        return step

    @property
    def generates(self) -> bool:
        return self.config.expert != "none"

    def merge(self, leaving: int, heir: int, record: Record, session: Session) -> None:
        weights = self.teacher.weights([leaving, heir], withheld=True)
        replay = self.replay(weights)
        steps = session.steps or self.config.steps_for(
            sum(d.images for d in self.teacher.domains if d.expert in (leaving, heir))
        )
        self.teacher.remove(leaving, heir)
        lesson = Lesson(self, heir, None, 0 * weights, weights, lambda _: replay, lambda _: replay, steps, steps)
        for _, job in self.generative_jobs(lesson):
            self.train("merge", job, steps, "decay", record, session)
