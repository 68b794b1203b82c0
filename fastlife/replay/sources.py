"""Sources of images with their clusters: stored ones, and generated ones."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from fastlife.data.tensors import to_tensor
from fastlife.ops import ExpertBank
from fastlife.replay.table import Batch
from fastlife.training import distributed, draws
from fastlife.types import Array

WINDOWS = 4  # of experts in one batch, where there are many


class Source(Protocol):
    @property
    def capturable(self) -> bool:
        """Whether it can be drawn from inside a CUDA graph."""

    def __call__(self, count: int) -> Batch:
        """This rank's share of `count` images."""


class Pixels:
    """Images at hand. They move to the device unless they would take over half its free memory."""

    def __init__(self, pixels: Array | Tensor, device: torch.device) -> None:
        self.pixels, self.device = torch.as_tensor(pixels), device
        if device.type != "cuda" or self.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
            self.pixels = self.pixels.to(device)

    @property
    def on_device(self) -> bool:
        return self.pixels.device == self.device

    def __getitem__(self, indices: Tensor) -> Tensor:
        return to_tensor(self.pixels.index_select(0, indices.to(self.pixels.device)), self.device)


class Stored:
    """Draws with replacement from some of the pixels, each of which has a row in the table."""

    def __init__(self, pixels: Pixels, indices: Tensor, rows: Tensor) -> None:
        self.pixels, self.indices, self.rows = pixels, indices.to(pixels.device), rows.to(pixels.device)

    @classmethod
    def of(cls, pixels: Array | Tensor, rows: Tensor, device: torch.device) -> "Stored":
        return cls(Pixels(pixels, device), torch.arange(len(rows)), rows)

    @property
    def capturable(self) -> bool:
        return self.pixels.on_device

    def __len__(self) -> int:
        return len(self.indices)

    def __call__(self, count: int) -> Batch:
        chosen = draws.integers(count, len(self), self.pixels.device)
        return Batch(self.pixels[self.indices[chosen]], self.rows[chosen])

    def among(self, wanted: Tensor) -> "Stored":
        """Those whose rows `wanted` marks."""
        kept = wanted.to(self.rows.device)[self.rows]
        return Stored(self.pixels, self.indices[kept], self.rows[kept])


Latents = Callable[[int], tuple[Tensor, Tensor]]  # from a count to what the networks read, and its rows


class Generated:
    """Frozen networks draw a batch in one pass, at a cost that does not depend on their number."""

    def __init__(self, bank: ExpertBank, positions: Tensor, latents: Latents, width: int) -> None:
        """`positions` gives each row's network in the bank, and `width` is that of the latents."""
        self.bank, self.positions, self.latents = bank, positions, latents
        self.capturable = bank.is_plain(torch.empty(1, width, device=positions.device))

    def with_latents(self, count: int) -> tuple[Tensor, Batch]:
        latents, rows = self.latents(count)
        return latents, Batch(self.bank.unchecked(latents, self.positions[rows]), rows)

    def __call__(self, count: int) -> Batch:
        return self.with_latents(count)[1]


class WeightedRows:
    """Draws rows of the table by weight."""

    def __init__(self, weights: Tensor, experts: int, device: torch.device) -> None:
        cumulative = weights.double().cumsum(0)
        self.cumulative, self.experts = (cumulative / cumulative[-1]).float().to(device), experts

    def __call__(self, count: int) -> Tensor:
        device = self.cumulative.device
        quantiles = draws.uniform(count, device)
        if self.experts > 2 * WINDOWS:
            # Reading every expert's weights would take longer than the arithmetic. So a batch comes from
            # a few random windows of about one expert each, which leaves every row its probability.
            starts = distributed.shard(torch.rand(WINDOWS, device=device).repeat(count)[:count])
            quantiles = (starts + quantiles / self.experts).frac()
        return torch.searchsorted(self.cumulative, quantiles, right=True)
