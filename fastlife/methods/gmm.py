"""GMM, the growing mixture of VAEs (thesis algorithms 2 to 4).

Its presets give D-TS's recipe VAE experts, their solvers and, as published, a shared trunk and the ELBO rule.
`parts.mixture` chooses among the components at test time. What is left for this file is translation.
"""

from collections.abc import Iterator

import torch

from fastlife.data.images import Images
from fastlife.methods.dts import Dts
from fastlife.methods.lesson import Lesson
from fastlife.parts import rules
from fastlife.parts.batches import Pixels
from fastlife.parts.classifying import jitter
from fastlife.parts.experts import BETAS
from fastlife.parts.translator import Translator
from fastlife.training import draws
from fastlife.training.graphs import Losses
from fastlife.training.loop import Job

PAIR_VIEWS = 128  # how often a translator may draw one pair; it would memorise a few, and then give them for any source


class Gmm(Dts):
    def require_suitable(self, images: Images) -> None:
        """Paired images are welcome."""

    def decide(self, images: Images, check: rules.Check) -> tuple[rules.Decision, int | None]:
        decision, domain = rules.decide(check)
        if images.targets is None:
            return decision, domain
        decision["decision"], decision["expert"] = "expand", None  # pairs cannot be replayed (section 4.2.4)
        return decision, None

    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        yield from super().jobs(lesson)
        if lesson.data is None or (images := lesson.data.images).targets is None:
            return
        translator = self.teacher[lesson.expert].translator = Translator(self.config).to(self.device)
        sources, targets = lesson.data.for_student.pixels, Pixels(images.targets, self.device)
        adam = lesson.optimise(f"translator@{lesson.expert}", [translator], self.config.expert_learning_rate, BETAS)
        count = max(8, self.config.batch // 4)

        def step() -> Losses:
            rows = draws.integers(count, len(images), self.device)
            pairs = torch.cat([sources[rows], targets[rows]], 1)
            source, target = jitter(pairs, self.config.augment).chunk(2, 1)  # one jitter for both
            loss = translator.loss(source, target, self.backend)  # eq. 4.7
            adam.minimise(loss)
            return {"translator": loss}

        effort = PAIR_VIEWS * len(images) / (count * lesson.usual_steps) if self.config.private else 1.0
        job = lesson.job(step, min(1.0, effort))
        job.capturable &= targets.on_device
        yield "translator", job
