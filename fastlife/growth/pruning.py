"""Choosing which expert goes when the teacher is over its budget (thesis algorithm 8)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlife.config import choice, number
from fastlife.memories import Memory
from fastlife.ops import FrechetIndex, Moments


@dataclass(frozen=True)
class PruningSettings:
    max_experts: int = number(32, 2, 4096, adjustable=True)
    pruning: str = choice("merge", "remove")


def _closest(discrepancy: Tensor) -> tuple[int, int]:
    return min(itertools.combinations(range(len(discrepancy)), 2), key=lambda pair: float(discrepancy[pair]))


def pair_to_merge(frozen: Sequence[Memory]) -> tuple[int, int]:
    """The positions of the expert that goes and of the one that stays.

    They are the two whose real images are nearest, counting against experts that hold many domains already.
    The one that holds more stays.
    """
    held = [[domain.signature["appearance"] for domain in memory.contents.domains] for memory in frozen]
    signatures, index = [sum(domains[1:], domains[0]) for domains in held], FrechetIndex()
    for moments in signatures:
        index.add(moments)
    sizes = torch.tensor([len(domains) for domains in held])
    pair = _closest(torch.stack([index.distances(moments) for moments in signatures]) * (sizes + sizes[:, None]))
    staying, leaving = sorted(pair, key=lambda position: -len(held[position]))
    return leaving, staying


def expert_to_remove(latents: Sequence[Tensor]) -> int:
    """Eqs. 6.7 to 6.9: of the two experts whose samples' latents are nearest, the less distinct from the others."""
    moments = [Moments.of(own) for own in latents]
    means, variances = torch.stack([m.mean for m in moments]), torch.stack([m.covariance.trace() for m in moments])
    # The expectation of eq. 6.7 over independent samples.
    discrepancy = (torch.cdist(means, means).square() + variances + variances[:, None]).fill_diagonal_(0)
    return min(_closest(discrepancy), key=lambda position: float(discrepancy[position].sum()))
