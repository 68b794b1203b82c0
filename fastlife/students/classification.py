"""Training a classifier on real and replayed images (thesis eqs. 5.14 to 5.16)."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.config import choice, number
from fastlife.nn import Network
from fastlife.nn.codes import one_hot
from fastlife.nn.network import Function
from fastlife.replay.batches import Batches, WithinTask
from fastlife.students.augmentation import jitter
from fastlife.training import distributed
from fastlife.training.adam import Adam
from fastlife.training.objective import Losses, Objective

SHARPER = 1.6  # smoothed targets make a network unsure, so its logits are this much larger than those that they train
PLENTY = 1000  # images of a label, which need no margin
WIDEST_MARGIN, LONG_RUN = 4.0, 1000  # logits; updates
FEW_STRAYS, REAL_WEIGHT = 0.05, 0.1  # see `_across_tasks_if_alike`


@dataclass(frozen=True)
class ClassifierSettings:
    classifier: str = choice("own", "reader")
    classifier_width: int = number(32, 2, 512)
    classifier_effort: float = number(1.0, 0.001, 1000)
    augment: float = number(1.0, 0, 4)
    smoothing: float = number(0.1, 0, 0.9)
    distil: float = number(0.75, 0, 1)

    def grown(self, network: Network | None, labels: int, build: Callable[[int, int, bool], Network]) -> Network:
        """The network, or a new one from `Networks.classifier`, with an output for each label."""
        network = network or build(self.classifier_width, labels, self.classifier == "reader")
        network.grow_outputs(labels)
        return network


def margins(counts: Tensor, steps: int) -> Tensor:
    """[labels] the lead that each label's logit is trained to have, from how many images it has had.

    A few images, however often they are drawn, cover only a part of their class, and the longer the training, the
    closer the boundary draws around it. A margin widens that part again.
    """
    usual = counts.float().mean().clamp(max=PLENTY)
    return (usual / counts.clamp(min=1)).log().clamp(0, WIDEST_MARGIN) * min(1, steps / LONG_RUN) ** 0.5


class ClassifierLoss:
    """Cross-entropy. On replayed images, part of the target is what the classifier said before this task:
    that carries over what it learnt from real images."""

    def __init__(
        self,
        network: Network,
        settings: ClassifierSettings,
        batches: Batches,
        known: Tensor | None = None,
        narrow: bool = False,
        photographs: bool = False,
    ) -> None:
        """`known` [labels] marks those that the network has learnt.

        `narrow` says that generated images, where they replace the task's, vary in too few ways.
        """
        table = batches.table
        self.network, self.settings, self.within_task = network, settings, batches.within_task
        self.narrow, self.photographs = narrow, photographs
        self.margins = margins(table.label_counts(), batches.steps).to(table.device)
        self.earlier: tuple[Function, Tensor] | None = None
        if settings.distil and known is not None and known.any():
            self.earlier = copy.deepcopy(network), ~known.to(table.device)

    def _logits(self, network: Function, images: Tensor) -> Tensor:
        scale = 1 / SHARPER if self.settings.smoothing else 1
        return scale * (network(images) - self.margins)

    def __call__(self, images: Tensor, label: Tensor, replayed: int = 0) -> Tensor:
        """The last `replayed` images are replayed ones."""
        images = jitter(images, self.settings.augment)
        logits = self._logits(self.network, images)
        if not self.within_task:
            return self._across_tasks(images, logits, label, replayed)
        count = self.within_task.images // distributed.world()
        within = self._within_task(logits[:count], label[:count], self.within_task)
        if self.narrow:
            within = within + self._across_tasks_if_alike(logits[:count], label[:count], self.within_task)
        if self.photographs and self.earlier:
            within = within + self._as_before(self.earlier[0], images[:count], logits[:count], self.within_task)
        across = self._across_tasks(images[count:], logits[count:], label[count:], replayed)
        return across.lerp(within, count / len(images))

    def _within_task(self, logits: Tensor, label: Tensor, task: WithinTask) -> Tensor:
        target = one_hot(label, logits.shape[1])[:, task.labels]
        return F.cross_entropy(logits.index_select(1, task.labels), target, label_smoothing=self.settings.smoothing)

    def _as_before(self, earlier: Function, images: Tensor, logits: Tensor, task: WithinTask) -> Tensor:
        """Among the other labels, the classifier keeps its earlier answers (Li and Hoiem, 2016).

        That makes up for the poor replay of photographs. Simpler images would be drawn to the old labels by it.
        """
        with torch.no_grad():
            answers = self._logits(earlier, images)[:, task.other_labels].softmax(1)
        return F.cross_entropy(logits.index_select(1, task.other_labels), answers)

    def _across_tasks_if_alike(self, logits: Tensor, label: Tensor, task: WithinTask) -> Tensor:
        """Real images also teach their labels apart from the others, but only while few stray to those.

        They are then so like the generated ones that being real does not give their task away.
        """
        strays = logits.index_select(1, task.labels).amax(1) < logits.amax(1)
        alike = distributed.average(strays.float().mean()) < FEW_STRAYS
        loss = F.cross_entropy(logits, one_hot(label, logits.shape[1]), label_smoothing=self.settings.smoothing)
        return torch.where(alike, REAL_WEIGHT * loss, 0)

    def _across_tasks(self, images: Tensor, logits: Tensor, label: Tensor, replayed: int) -> Tensor:
        target = one_hot(label, logits.shape[1])
        target = target.lerp(target.mean(1, keepdim=True), self.settings.smoothing)  # an unlabelled row stays zero
        if self.earlier and replayed:
            network, unknown = self.earlier
            with torch.no_grad():
                answers = self._logits(network, images[-replayed:]).masked_fill(unknown, -1e4).softmax(1)
                target[-replayed:].lerp_(answers, self.settings.distil)
        return F.cross_entropy(logits, target)

    def objective(self, adam: Adam, batches: Batches, effort: float = 1.0) -> Objective:
        def step(progress: Tensor) -> Losses:
            images, rows = batches()
            loss = self(images, batches.table.label_of(rows), len(images) - batches.new_here)
            adam.minimise(loss)
            return {adam.name: loss}

        return Objective(step, [adam], batches, effort)
