"""What a task's batches are made of: its own images, and replay, in proportion to their weights."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastlife.config import Config
from fastlife.memories import Memory, Replay
from fastlife.memories.experts import ExpertSettings
from fastlife.privacy.guard import rare_floor
from fastlife.replay import pools
from fastlife.replay.batches import Batches, WithinTask, split
from fastlife.replay.sources import Source, Stored
from fastlife.replay.table import Table
from fastlife.tasks.admission import Data
from fastlife.training.settings import TrainingSettings
from fastlife.training.trainer import Log

WITHIN_TASK = 3 / 8  # of a classifier's batch


def _share(part: Tensor, rest: Tensor, floor: float = 0.0) -> float:
    return max(floor, float(part.sum() / (part.sum() + rest.sum())))


@dataclass
class Rehearsal:
    config: Config
    replay: Replay
    table: Table
    old: Tensor  # [rows] the weight of what has to be replayed
    new: Tensor  # [rows] the weight of the task's images
    data: Data | None  # None where there is only replay
    steps: int
    usual_steps: int  # if the user had not asked for a number
    floor: float = 0.0  # the least share of the task's images in a batch of the student or a classifier
    pace: float = 1.0  # scales every learning rate
    student_pace: float = 1.0  # scales the student's once more
    log: Log = field(default_factory=lambda: Log("replay"))

    def __post_init__(self) -> None:
        self.settings = self.config.of(TrainingSettings)

    @classmethod
    def of_replay(cls, config: Config, replay: Replay, table: Table, weights: Tensor, steps: int) -> "Rehearsal":
        return cls(config, replay, table, weights, torch.zeros_like(weights), None, steps, steps)

    def labels_in(self, weights: Tensor) -> Tensor:
        """[labels] whether each has any weight."""
        return self.table.by_label(weights) > 0

    def new_share(self, floor: float, wanted: Tensor | None = None) -> float:
        """The task's part of the weight of the wanted rows, and at least `floor`."""
        drawable = ~self.table.rare if wanted is None else wanted & ~self.table.rare
        return _share(self.new * drawable, self.old * drawable, floor)

    def _ready(self, source: Source | None, count: int) -> tuple[Source | None, int]:
        if source and count:
            with self.log.timing(pools.TIMED_AS):
                source = pools.for_training(source, count, self.steps, self.config.size**2 * self.config.channels)
        return source, count

    def mixture(
        self, real: Stored | None, size: int, wanted: Tensor | None = None, floor: float = 0.0, echo: float = 0.0
    ) -> Batches:
        """`real` images and then replayed ones, of the wanted rows. The share `echo` of replay comes from echoes."""
        if self.data and not self.data.for_student:  # a handful of familiar images teach only the classifiers
            return Batches([], self.table, self.steps)
        wanted = ~self.table.rare if wanted is None else wanted & ~self.table.rare
        real = real.among(wanted) if real else None
        replay = self.replay.of(self.old * wanted)
        new, old = split(size, 1.0 if not replay else 0.0 if not real else self.new_share(floor, wanted))
        echoes = self.replay.echoes(self.old * wanted) if echo and replay else None
        echoed, replayed = split(old, echo if echoes else 0.0)
        parts = [(real, new), self._ready(echoes, echoed), self._ready(replay, replayed)]
        return Batches(parts, self.table, self.steps, self.pace, new)

    def for_expert(self, expert: Memory) -> Batches:
        """A reused expert replays itself."""
        real = self.data.for_generators if self.data else None
        return self.mixture(real, self.settings.batch, self.table.expert == expert.contents.id)

    def for_student(self, wanted: Tensor | None = None) -> Batches:
        real, echo = self.data.for_student if self.data else None, self.config.of(ExpertSettings).echo
        batches = self.mixture(real, self.settings.student_batch, wanted, self.floor, echo)
        batches.pace *= self.student_pace
        return batches

    def for_classifier(self, size: int, wanted: Tensor, generated: bool = False) -> Batches:
        """Labelled images, with the rare labels raised.

        With `generated`, replay stands in for the task's images wherever it can. They still teach the task's labels
        apart from one another, where their sharpness gives nothing away.
        """
        new, old = self._with_rare_raised(wanted & self.table.labelled)
        replaced = new * ~self.table.rare if generated else torch.zeros_like(new)
        own_labels, other_labels = self.labels_in(replaced), self.labels_in(old) & ~self.labels_in(new)
        real = self.data.for_classifiers.among(replaced > 0) if self.data else None
        if not real or own_labels.sum() < 2:
            return self._across_tasks(size, new, old, replaced, self.floor)

        within, across = split(size, WITHIN_TASK)
        rest = self._across_tasks(across, new, old, replaced, floor=0.0)  # more of the task would bias the classifier
        indices = (labels.nonzero()[:, 0].to(self.table.device) for labels in (own_labels, other_labels))
        parts = [(real, within), *rest.parts]
        return replace(rest, parts=parts, new=within + rest.new, within_task=WithinTask(within, *indices))

    def _with_rare_raised(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """`new` and `old` in the wanted rows."""
        new, old = self.new * wanted, self.old * wanted
        totals = self.table.by_label(new + old)
        factor_of_label = torch.where(totals > 0, rare_floor(totals) / totals, 0).clamp(min=1)
        factor = factor_of_label[self.table.label.clamp(min=0)]
        return new * factor, old * factor

    def _across_tasks(self, size: int, new: Tensor, old: Tensor, replaced: Tensor, floor: float) -> Batches:
        """The task's images, replay that stands in for the `replaced` part of them, and replay of the past."""
        real = self.data.for_classifiers.among(new > replaced) if self.data else None
        stand_in, replay = self.replay.of(replaced), self.replay.for_classifiers(old)
        of_task, replayed = split(size, 1.0 if not replay else 0.0 if not new.any() else _share(new, old, floor))
        as_they_are, standing_in = split(of_task, _share(new - replaced, replaced) if stand_in else 1.0)
        parts = [(real, as_they_are), self._ready(stand_in, standing_in), self._ready(replay, replayed)]
        return Batches(parts, self.table, self.steps, self.pace, of_task)
