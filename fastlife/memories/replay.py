"""Replay from a set of memories."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastlife.memories import reservoir
from fastlife.memories.experts import generated, positions_of
from fastlife.memories.protocol import Memory
from fastlife.replay.sources import Source, Stored
from fastlife.replay.table import POOLED, Table
from fastlife.students import Student
from fastlife.types import Label


def table_of(memories: Sequence[Memory], labels: Sequence[Label], device: torch.device) -> Table:
    contents = [memory.contents for memory in memories]
    clusters = [cluster for own in contents for cluster in own.clusters]
    experts = [own.id for own in contents for _ in own.clusters]
    return Table(
        clusters, experts, torch.cat([torch.empty(0, device=device), *(own.codes for own in contents)]), labels
    )


class Replay:
    """Each source that it makes has frozen copies of the networks. `weights` have an entry for each row of `table`."""

    def __init__(self, memories: Sequence[Memory], student: Student, table: Table, private: bool) -> None:
        self.memories, self.student, self.table, self.private = memories, student, table, private

    def _holding(self, weights: Tensor) -> list[Memory]:
        ids = set(self.table.expert[weights > 0].tolist())
        return [memory for memory in self.memories if memory.contents.id in ids]

    def _drawn(self, weights: Tensor) -> Source | None:
        memories = self._holding(weights)
        return memories[0].replay(memories, weights, self.table, self.student) if memories else None

    def of(self, weights: Tensor) -> Source | None:
        """For the networks that can draw. None where there is nothing to replay."""
        if self.private and reservoir.reservoirs(self.memories):
            stored = self._drawn(torch.ones_like(weights))
            return reservoir.guarded(stored, weights, self.table) if isinstance(stored, Stored) else None
        return self._drawn(weights)

    def for_classifiers(self, weights: Tensor) -> Source | None:
        """Generators have only the pool of the rare labels, on which a classifier keeps its own answers."""
        table = self.table
        if not self.memories[0].generates:
            return self._drawn(weights)
        pool = table.weights() * (table.label == POOLED)
        if pool.any():
            weights = weights + pool * weights[table.rare].sum() / pool.sum()
        return self._drawn(weights * ~table.rare)

    def echoes(self, weights: Tensor) -> Source | None:
        memories = self._holding(weights)
        echoes = [memory.contents.echo for memory in memories if memory.contents.echo]
        if not echoes:
            return None
        means = torch.zeros(len(self.table), self.student.z_width, device=self.table.device)
        for own in (memory.contents for memory in memories):
            means[self.table.rows(torch.tensor([cluster.id for cluster in own.clusters]))] = own.latents
        positions = positions_of(memories, self.table)
        return generated(
            echoes, positions, weights, means.shape[1], lambda noise, rows: torch.cat([noise, means[rows]], 1)
        )
