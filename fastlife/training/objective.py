"""What a part hands to the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fastlife.training.adam import Adam

Losses = dict[str, Tensor]


class Feed(Protocol):
    """The batches that an objective trains on."""

    steps: int
    pace: float  # scales the learning rates

    @property
    def capturable(self) -> bool:
        """Whether they can be drawn inside a CUDA graph."""

    def __bool__(self) -> bool:
        """False where there is nothing to train on."""


@dataclass
class Objective:
    """One update, and the optimisers that it moves.

    `step` gets the training's progress, from 0 to 1. It is a function of that, of the optimisers' buffers and of the
    seed, and of nothing else. It may not wait for the device or change shapes.
    """

    step: Callable[[Tensor], Losses]
    optimisers: Sequence[Adam]
    feed: Feed
    effort: float = 1.0  # its updates for each of the feed's steps
