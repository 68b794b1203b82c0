"""What the methods need of a memory."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from torch import Tensor

from fastlife.config import Config, NoSettings
from fastlife.memories.contents import Contents
from fastlife.nn import Networks
from fastlife.replay.batches import Batches
from fastlife.replay.sources import Source
from fastlife.replay.table import Batch, Table
from fastlife.students import Student
from fastlife.training.objective import Objective


class Memory(Protocol):
    """A `Trainable` module. A kind that names this as a base gets these defaults, which learn and replay nothing."""

    Settings: ClassVar[type] = NoSettings
    generates: ClassVar[bool] = False  # whether it can draw a task's images as soon as it has learnt them
    is_expert: ClassVar[bool] = False  # whether it draws them with a generator of its own
    replays_prior: ClassVar[bool] = False  # whether it draws from the student's prior, which must then stay as it is
    kernel_prior: ClassVar[bool] = False  # whether its images are so lifelike that the prior keeps the latent of each
    narrow: ClassVar[bool] = False  # whether its images look right, but vary in too few ways to teach a classifier well
    contents: Contents

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: "Memory | None") -> None:
        """`first` is the run's first memory, unless this is it."""

    @property
    def clusters_per_task(self) -> int:
        """How many to divide a task's new labels into. With 0, each label is one, and has no centre."""
        return 0

    def start_at(self, images: Tensor) -> None:
        """Called before its first task, with a few hundred of the images that it is about to train on."""
        return None

    def objective(self, batches: Batches) -> Objective | None:
        return None

    def freeze(self, examples: Sequence[Batch], table: Table) -> None:
        """Called after training, with batches like those that it trained on."""
        return None

    def drop_pool(self) -> None:
        """Called after training, and at the end of every change, so that no later one depends on what was drawn."""
        return None

    @classmethod
    def replay(cls, memories: Sequence["Memory"], weights: Tensor, table: Table, student: Student) -> Source | None:
        """Draws the table's rows by weight. `memories` are those of this kind that hold any of that weight."""
        return None
