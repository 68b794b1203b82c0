"""Choosing which expert goes when the teacher is over its budget (thesis algorithm 8)."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fastlife.ops import FrechetIndex, Moments
from fastlife.parts.teacher import Teacher


def _closest(discrepancy: Tensor) -> tuple[int, int]:
    return min(itertools.combinations(range(len(discrepancy)), 2), key=lambda pair: float(discrepancy[pair]))


def pair_to_merge(teacher: Teacher, frozen: list[int]) -> tuple[int, int]:
    """The expert that goes and its heir: the two whose real images are nearest, counting against experts that
    hold many domains already. The heir is the one that holds more."""
    held = [[domain.signature["appearance"] for domain in teacher.domains if domain.expert == e] for e in frozen]
    signatures, index = [sum(domains[1:], domains[0]) for domains in held], FrechetIndex()
    for moments in signatures:
        index.add(moments)
    sizes = torch.tensor([len(domains) for domains in held])
    pair = _closest(torch.stack([index.distances(moments) for moments in signatures]) * (sizes + sizes[:, None]))
    heir, leaving = sorted(pair, key=lambda i: -len(held[i]))
    return frozen[leaving], frozen[heir]


def expert_to_remove(frozen: list[int], latents: Callable[[int], Tensor]) -> int:
    """Eqs. 6.7 to 6.9: of the two experts whose samples' latents are nearest, the less distinct from the others."""
    moments = [Moments.of(latents(expert)) for expert in frozen]
    means, variances = torch.stack([m.mean for m in moments]), torch.stack([m.covariance.trace() for m in moments])
    # The expectation of eq. 6.7 over independent samples.
    discrepancy = (torch.cdist(means, means).square() + variances + variances[:, None]).fill_diagonal_(0)
    return frozen[min(_closest(discrepancy), key=lambda i: float(discrepancy[i].sum()))]
