"""The memory of methods without a teacher: the student's own decoder, frozen (thesis section 3.3.4)."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fastlife.memories.protocol import Memory
from fastlife.memories.signature_only import SignatureOnly
from fastlife.nn import bank
from fastlife.replay.sources import Generated
from fastlife.replay.table import Table
from fastlife.students import ConditionalAutoencoder, Student
from fastlife.training import draws

LATENTS = 2**16  # drawn before training, so that a step only has to pick among them
FITTED, FEWEST_FITTED = 2**15, 64  # latents that a standard normal prior is fitted to: in all, and for a cluster


class FrozenDecoder(SignatureOnly):
    """Its part of the student's prior is fitted once, and then stays: replay keeps the decoder true to it.

    Fitting the prior again to the decoder's own output would only blur it.
    """

    generates: ClassVar[bool] = True
    replays_prior: ClassVar[bool] = True

    @classmethod
    def replay(cls, memories: Sequence[Memory], weights: Tensor, table: Table, student: Student) -> Generated | None:
        probabilities = student.prior.probabilities(weights, table)
        if not probabilities.any():
            return None
        latents, ids = student.prior.sample(LATENTS, probabilities)
        rows = table.rows(ids).to(table.device)

        def pick(count: int) -> tuple[Tensor, Tensor]:
            chosen = draws.integers(count, LATENTS, table.device)
            return latents[chosen], rows[chosen]

        positions = torch.zeros(len(table), dtype=torch.int64, device=table.device)
        return Generated(bank([student.decoder]), positions, pick, student.latent_width)


def remember(student: ConditionalAutoencoder, table: Table, z: Tensor, rows: Tensor) -> None:
    """Fits the prior of these rows' clusters to z."""
    student.prior.fit(student.conditioned(z, table.expert_of(rows), table.label_of(rows)), rows, table)


def remember_standard_normal(student: ConditionalAutoencoder, table: Table, expert: int) -> None:
    weights = table.weights([expert], withheld=True)
    each = weights.nonzero()[:, 0].repeat(FEWEST_FITTED)
    rows = torch.cat([torch.multinomial(weights, FITTED, replacement=True), each]).to(table.device)
    remember(student, table, torch.randn(len(rows), student.z_width, device=table.device), rows)
