"""Methods with no teacher, whose one decoder replays from a snapshot of itself (thesis section 3.3.4)."""

import torch
from torch import Tensor

from fastlife.methods.dts import Dts
from fastlife.methods.learner import FEWEST_A_LABEL, PRIOR_IMAGES
from fastlife.methods.lesson import Lesson
from fastlife.ops import ExpertBank
from fastlife.parts.batches import Batch
from fastlife.training import distributed, draws

POOL = 2**16  # latents drawn before a job, so that a step only has to pick among them


class Snapshot:
    """A frozen decoder, and latents to give it."""

    def __init__(self, decoder: ExpertBank, latents: Tensor, modes: Tensor) -> None:
        self.decoder, self.latents, self.modes = decoder, latents, modes

    def recall(self, count: int) -> tuple[Tensor, Batch]:
        rows = draws.integers(count, len(self.modes), self.modes.device)
        latents = self.latents[rows]
        return latents, Batch(self.decoder.unchecked(latents, torch.zeros_like(rows)), self.modes[rows])

    def __call__(self, count: int) -> Batch:
        return self.recall(count)[1]


class SelfReplaying(Dts):
    """The student's prior is fitted once for each task, and then stays: replay keeps the decoder true to it."""

    generates = True

    def replay(self, weights: Tensor) -> Snapshot | None:
        prior = self.student.prior
        probabilities = prior.probabilities(weights, self.teacher.leaders())
        if not probabilities.any():
            return None
        return Snapshot(ExpertBank([self.student.decoder], self.backend), *prior.sample(POOL, probabilities))

    def remember(self, lesson: Lesson, z: Tensor | None = None, modes: Tensor | None = None) -> None:
        """Fits the prior of the lesson's modes: to these latents, or else to the standard normal."""
        if z is None or modes is None:
            weights = self.teacher.weights([lesson.expert], withheld=True)
            each = weights.nonzero()[:, 0].repeat(8 * FEWEST_A_LABEL)
            modes = torch.cat([torch.multinomial(weights, 16 * PRIOR_IMAGES, True), each]).to(self.device)
            with distributed.alone():
                z = self.student.noise(len(modes))
        latents = self.student.conditioned(z, lesson.table.expert[modes], lesson.table.label[modes])
        self.student.prior.fit(latents.cpu(), modes.cpu())

    def refit(self, latents: Tensor, modes: Tensor) -> None:
        """Fitting it again to the decoder's own output would only blur it."""
