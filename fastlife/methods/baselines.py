"""The baselines that keep real images: `reservoir` a uniform sample of them, and `joint` all."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fastlife.methods.dts import Dts
from fastlife.methods.lesson import Lesson
from fastlife.parts.batches import Draw, Pixels, Real
from fastlife.parts.patchworks import HANDFUL, clouds, patchworks, varied
from fastlife.training.loop import Job

ENOUGH = 2000  # stored images; a student would memorise fewer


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

    def recall(self, weights: Tensor) -> Draw | None:
        store = self.store
        return (
            Real(Pixels(store.pixels, self.device), torch.arange(len(store.modes)), store.modes).among(weights > 0)
            or None
        )

    def replay(self, weights: Tensor) -> Draw | None:
        """The student is exported, so it sees a nearly empty store as it sees a small task."""
        if not self.config.private or not len(self.store.modes):
            return self.recall(weights)
        teacher, stored = self.teacher, self.store.pixels.cpu().numpy()
        drawn_as = [teacher.substitutes(m.domain)[0] if m.rare else row for row, m in enumerate(teacher.modes)]
        modes = torch.tensor(drawn_as)[self.store.modes.cpu()]
        parts, counts = [], []
        present = [mode for mode in modes.unique().tolist() if weights[mode] > 0]
        for mode in present:
            rows = (modes == mode).nonzero()[:, 0].numpy()
            counts.append(max(len(rows), len(rows) * ENOUGH // len(stored)))
            if len(rows) < HANDFUL:
                parts.append(clouds(counts[-1], *stored.shape[2:]))
            else:
                parts += [
                    stored[rows],
                    patchworks(stored, rows, counts[-1] - len(rows), varied(len(rows), len(stored))),
                ]
        if not present:
            return None
        pixels = Pixels(np.concatenate(parts), self.device)
        return Real(pixels, torch.arange(sum(counts)), torch.tensor(present).repeat_interleave(torch.tensor(counts)))

    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        yield from super().jobs(lesson)
        assert lesson.data is not None
        data = lesson.data
        modes = torch.full((len(data.shown.pixels),), -1)
        for real in (data.for_student, data.for_classifiers):
            modes[real.rows.cpu()] = real.modes.cpu()
        rows = (modes[: len(data.images)] >= 0).nonzero()[:, 0]
        self.store.offer(torch.as_tensor(data.images.pixels)[rows], modes[rows], self.config.reservoir)
