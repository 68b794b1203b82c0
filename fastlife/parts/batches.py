"""Where a step's images come from: real data held on the device, replay, or a mixture of both."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastlife.ops import ExpertBank
from fastlife.parts.features import to_tensor
from fastlife.training import distributed, draws
from fastlife_export.preprocess import Array

WINDOWS = 4


class Batch(NamedTuple):
    images: Tensor
    modes: Tensor  # [n] rows of the teacher's table of modes


Draw = Callable[[int], Batch]  # from a global count


class Pixels:
    """Images at hand. They move to the device unless they would take over half its free memory."""

    def __init__(self, pixels: Array | Tensor, device: torch.device) -> None:
        self.pixels, self.device = torch.as_tensor(pixels), device
        if device.type != "cuda" or self.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
            self.pixels = self.pixels.to(device)

    @property
    def on_device(self) -> bool:
        return self.pixels.device == self.device

    def __getitem__(self, rows: Tensor) -> Tensor:
        return to_tensor(self.pixels.index_select(0, rows.to(self.pixels.device)), self.device)


class Real:
    """Draws with replacement from some rows of the pixels, each of which has a mode."""

    def __init__(self, pixels: Pixels, rows: Tensor, modes: Tensor) -> None:
        self.pixels, self.rows, self.modes = pixels, rows.to(pixels.device), modes.to(pixels.device)

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, count: int) -> Batch:
        chosen = draws.integers(count, len(self), self.pixels.device)
        return Batch(self.pixels[self.rows[chosen]], self.modes[chosen])

    def among(self, wanted: Tensor) -> "Real":
        """The rows of the modes that `wanted` [modes] marks."""
        kept = wanted.to(self.modes.device)[self.modes]
        return Real(self.pixels, self.rows[kept], self.modes[kept])


class Replay:
    """Draws modes by weight and generates them in one pass, at a cost that does not depend on the number of experts."""

    def __init__(
        self,
        bank: ExpertBank,
        positions: Tensor,
        weights: Tensor,
        width: int,
        inputs: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`positions` and `weights` have a row a mode. inputs(noise [n, width], modes) is what the bank reads."""
        self.bank, self.positions, self.width, self.inputs = bank, positions, width, inputs
        self.relabel: Callable[[Batch], Batch] | None = None
        cumulative = weights.double().cumsum(0)
        self.cumulative = (cumulative / cumulative[-1]).float().to(positions.device)

    def modes(self, count: int) -> Tensor:
        device = self.positions.device
        quantiles = draws.uniform(count, device)
        if len(self.bank) > 2 * WINDOWS:
            # Reading every expert's weights would take longer than the arithmetic. So a batch comes from
            # a few random windows of about one expert each, which leaves every mode its probability.
            starts = distributed.shard(torch.rand(WINDOWS, device=device).repeat(count)[:count])
            quantiles = (starts + quantiles / len(self.bank)).frac()
        return torch.searchsorted(self.cumulative, quantiles, right=True)

    def __call__(self, count: int) -> Batch:
        modes = self.modes(count)
        inputs = self.inputs(draws.normal(count, self.width, modes.device), modes)
        batch = Batch(self.bank.unchecked(inputs, self.positions[modes]), modes)
        return self.relabel(batch) if self.relabel else batch


def split(count: int, new_share: float) -> tuple[int, int]:
    """`count` as new and old images. Both are multiples of 8 where they can be, so that up to 8 ranks share them."""
    if new_share in (0, 1) or not count:
        return (count, 0) if new_share else (0, count)
    unit = max(8 if count >= 32 and count % 8 == 0 else 1, distributed.world())
    new = max(unit, min(count - unit, round(count * new_share / unit) * unit))
    return new, count - new


def joined(batches: Sequence[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else Batch(*map(torch.cat, zip(*batches, strict=True)))


def mixture(parts: Sequence[tuple[Draw | None, int]]) -> Callable[[], Batch]:
    return lambda: joined([source(count) for source, count in parts if source and count])
