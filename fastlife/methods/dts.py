"""D-TS, the dynamic teacher and student (thesis algorithms 5 and 6)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastlife.methods.learner import PRIOR_IMAGES, Learner, Record, Session
from fastlife.methods.lesson import Lesson
from fastlife.parts.batches import Batch
from fastlife.parts.classifying import ClassifierLoss
from fastlife.parts.echo import Echo
from fastlife.parts.experts import BETAS
from fastlife.training import distributed
from fastlife.training.graphs import Losses, Step, in_parallel
from fastlife.training.loop import Job


class Dts(Learner):
    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        yield from self.expert_jobs("teacher and student", lesson)
        yield from self.classifier_jobs(lesson)

    def expert_jobs(self, name: str, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        """The expert with its solver and, unless there are no real images, the student."""
        own = lesson.table.expert.cpu() == lesson.expert
        draw, _ = lesson.mixture(self.config.batch, own)  # a reused expert replays itself
        parts = list(self.expert_steps(lesson, draw))
        parts += [self.student_step(lesson)] if lesson.real else []
        parts += self.solver_steps(lesson, own)
        yield name, lesson.job(lambda: in_parallel(self.device, *parts))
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

    def solver_steps(self, lesson: Lesson, own: torch.Tensor) -> Iterator[Step]:
        """Eq. 5.14."""
        solver, taught = self.teacher[lesson.expert].solver, lesson.new if lesson.real else lesson.old
        if solver is not None and (taught * lesson.labelled).any():
            yield self.classifier_step(lesson, f"solver@{lesson.expert}", solver, own & lesson.labelled)

    def student_step(self, lesson: Lesson) -> Step:
        """Eq. 5.13, or eqs. 5.16 and 5.17 where the decoder reads the classifier's relaxed output."""
        c, student, table = self.config, self.student, lesson.table
        draw, new = lesson.mixture(c.student_batch, floor=c.min_new_share, echo=c.echo)
        classify = self.joint_classifier(lesson)
        networks = [student.encoder, student.decoder, student.expert_head, student.classifier if classify else None]
        adam = lesson.optimise("student", networks, c.learning_rate, BETAS)

        def step() -> Losses:
            images, modes = draw()
            label = table.label[modes] if student.sees_label else None
            fit = student.fit(images, table.expert[modes], label, self.backend, lesson.progress)
            loss = fit.loss.mean() + classify(images, label) if classify else fit.loss.mean()
            adam.minimise(loss)
            return {"student": loss, "mse": fit.error[: new // distributed.world()].mean()}

        return step

    def joint_classifier(self, lesson: Lesson) -> Any:
        """The classifier's loss, where it trains with the student. Otherwise it has a job of its own."""
        if self.student.classifier is None or not (self.student.sees_label and self.config.gumbel):
            return None
        return ClassifierLoss(self.student.classifier, self.config, self.backend)

    def classifier_jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        """Eq. 5.16, once the expert can generate the new classes."""
        network = self.student.classifier
        if network is not None and (lesson.new * lesson.labelled).any() and not self.joint_classifier(lesson):
            step = self.classifier_step(lesson, "classifier", network, lesson.labelled)
            yield "classifier", lesson.job(step, self.config.classifier_effort)

    def classifier_step(self, lesson: Lesson, name: str, network: torch.nn.Module, wanted: torch.Tensor) -> Step:
        c, label = self.config, lesson.table.label
        known, present = (lesson.labels_in(weights * wanted) for weights in (lesson.old, lesson.new))
        # Where only the new classes have real images, sharpness would give them away: generate those too.
        generate = name == "classifier" and bool((known & ~present).any()) and self.generates
        draw, new = lesson.mixture(2 * c.batch, wanted, c.min_new_share, generate)
        loss_of = ClassifierLoss(network, c, self.backend, known.to(self.device))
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
        lesson = Lesson(self, heir, None, torch.empty(0, dtype=torch.int64), 0 * weights, weights, lambda _: replay)
        for name, job in self.expert_jobs("merge", lesson):
            self.train(name, job, steps, "decay", record, session)
