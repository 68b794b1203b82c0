"""The memory of the baselines that keep real images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fastlife.config import Config, number
from fastlife.memories.contents import Contents
from fastlife.memories.protocol import Memory
from fastlife.memories.signature_only import SignatureOnly
from fastlife.nn import Networks
from fastlife.privacy.patchworks import HANDFUL, clouds, patchworks, varied
from fastlife.replay.sources import Stored
from fastlife.replay.table import Table
from fastlife.students import Student

ENOUGH = 2000  # stored images; a student would memorise fewer


@dataclass(frozen=True)
class ReservoirSettings:
    reservoir: int = number(2000, 1, 10**7)


class Reservoir(SignatureOnly):
    """Every image gets a random key, and the run keeps those with the lowest: a uniform sample of all so far."""

    Settings: ClassVar[type] = ReservoirSettings
    pixels: Tensor
    clusters: Tensor  # each image's, by id
    keys: Tensor

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: Memory | None) -> None:
        super().__init__(contents, config, networks, first)
        self.register_buffer("pixels", torch.empty(0, config.size, config.size, config.channels, dtype=torch.uint8))
        self.register_buffer("clusters", torch.empty(0, dtype=torch.int64))
        self.register_buffer("keys", torch.empty(0))

    def offer(self, pixels: Tensor, clusters: Tensor) -> None:
        self.keys = torch.cat([self.keys, torch.rand(len(clusters)).to(self.keys)])
        self.pixels = torch.cat([self.pixels, pixels.to(self.pixels)])
        self.clusters = torch.cat([self.clusters, clusters.to(self.clusters)])

    def keep(self, kept: Tensor) -> None:
        self.pixels, self.clusters, self.keys = self.pixels[kept], self.clusters[kept], self.keys[kept]

    @classmethod
    def replay(cls, memories: Sequence[Memory], weights: Tensor, table: Table, student: Student) -> Stored | None:
        own = reservoirs(memories)
        order = torch.cat([memory.keys for memory in own]).argsort()
        pixels = torch.cat([memory.pixels for memory in own])[order]
        rows = table.rows(torch.cat([memory.clusters for memory in own])[order])
        return Stored.of(pixels, rows, table.device).among(weights > 0) or None


def reservoirs(memories: Sequence[Memory]) -> list[Reservoir]:
    return [memory for memory in memories if isinstance(memory, Reservoir)]


def trim(memories: Sequence[Reservoir], capacity: int) -> None:
    keys = [memory.keys for memory in memories]
    ranks = torch.cat(keys).argsort().argsort()
    for memory, own in zip(memories, ranks.split(list(map(len, keys))), strict=True):
        memory.keep(own < capacity)


def guarded(stored: Stored, weights: Tensor, table: Table) -> Stored | None:
    """The stored images as the student may see them. It is exported, so it sees a few as it sees a small task."""
    pixels = stored.pixels.pixels.cpu().numpy()
    drawn_as = [int(table.substitutes(c.domain)[0]) if c.rare else row for row, c in enumerate(table.clusters)]
    rows = torch.tensor(drawn_as)[stored.rows.cpu()]
    present = [row for row in rows.unique().tolist() if weights[row] > 0]
    if not present:
        return None
    parts, counts = [], []
    for row in present:
        members = stored.indices.cpu()[rows == row].numpy()
        counts.append(max(len(members), len(members) * ENOUGH // len(pixels)))
        if len(members) < HANDFUL:
            parts.append(clouds(counts[-1], *pixels.shape[2:]))
        else:
            blend = varied(len(members), len(pixels))
            parts += [pixels[members], patchworks(pixels, members, counts[-1] - len(members), blend)]
    return Stored.of(np.concatenate(parts), torch.tensor(present).repeat_interleave(torch.tensor(counts)), table.device)
