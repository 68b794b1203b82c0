"""The classifiers of several experts (thesis eq. 5.14), in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastlife.memories.contents import Contents
from fastlife.nn import Network, bank
from fastlife.replay.table import Table


class Solvers:
    """Each chooses among the labels that its expert has learnt."""

    def __init__(self, networks: Sequence[Network], ids: Sequence[int], table: Table) -> None:
        self.bank = bank(networks)
        row_of_label = torch.full((len(ids), table.labels), -1)
        for row, (cluster, expert, label) in enumerate(zip(table.clusters, table.expert, table.label, strict=True)):
            if expert in ids and label >= 0 and cluster.weight > 0:
                row_of_label[ids.index(int(expert)), label] = row
        self.row_of_label = row_of_label.to(table.device)

    @classmethod
    def of(cls, experts: Sequence[Contents], table: Table) -> "Solvers | None":
        """None unless each has one."""
        networks = [expert.solver for expert in experts if expert.solver]
        return cls(networks, [expert.id for expert in experts], table) if len(networks) == len(experts) else None

    def rows(self, images: Tensor, positions: Tensor, otherwise: Tensor) -> Tensor:
        """The row of each image's label, by the solver at its position, or `otherwise` where that knows none."""
        candidates = self.row_of_label[positions]
        label = self.bank.unchecked(images, positions).masked_fill(candidates < 0, -torch.inf).argmax(1)
        named = self.row_of_label[positions, label]
        return torch.where(named < 0, otherwise, named)
