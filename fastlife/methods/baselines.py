"""The baselines that keep real images: `reservoir` a uniform sample of them, and `joint` all."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastlife.methods.dts import Dts
from fastlife.methods.lesson import Lesson
from fastlife.parts.batches import Draw, Real
from fastlife.training.loop import Job


class Store(nn.Module):
    """The images with the lowest random keys so far, which is a uniform sample of all that were offered."""

    pixels: Tensor
    modes: Tensor
    keys: Tensor

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("pixels", torch.empty(0, size, size, channels, dtype=torch.uint8))
        self.register_buffer("modes", torch.empty(0, dtype=torch.int64))
        self.register_buffer("keys", torch.empty(0))

    def offer(self, pixels: Tensor, modes: Tensor, capacity: int) -> None:
        self.keys, kept = torch.cat([self.keys, torch.rand(len(modes)).to(self.keys)]).sort()
        self.keys, kept = self.keys[:capacity], kept[:capacity]
        self.pixels = torch.cat([self.pixels, pixels.to(kept.device)])[kept]
        self.modes = torch.cat([self.modes, modes.to(kept.device)])[kept]


class Rehearsal(Dts):
    def own_modules(self) -> dict[str, nn.Module]:
        self.store = Store(self.config.size, self.config.channels)
        return {"store": self.store}

    def replay(self, weights: Tensor) -> Draw | None:
        rows = (weights[self.store.modes.cpu()] > 0).nonzero()[:, 0]
        return Real(self.store.pixels, self.store.modes, self.device).among(rows) if len(rows) else None

    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        yield from super().jobs(lesson)
        assert lesson.real is not None
        self.store.offer(lesson.real.pixels, lesson.modes, self.config.reservoir)
