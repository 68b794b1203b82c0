"""Fitting the student's prior to the latents of replayed images."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastlife.data.tensors import batch_size
from fastlife.memories import Memory
from fastlife.replay.pools import in_batches
from fastlife.replay.sources import Source, Stored
from fastlife.replay.table import Batch, Table
from fastlife.state import State, evaluating
from fastlife.tasks.task import Task
from fastlife.training.trainer import Log
from fastlife.training.vae import reconstruction_error

PRIOR_IMAGES, FEWEST_A_LABEL = 2048, 8
FEWEST_KERNELS, KERNELS_IN_ALL = 256, 8192  # of one memory; and of a run, unless that leaves them fewer


def covering(
    source_of: Callable[[Tensor], Source | None], weights: Tensor, count: int, table: Table, side: int
) -> Iterator[Batch]:
    """`count` images drawn from source_of(weights), and then more until every label has a few."""
    groups, found = table.groups(), torch.zeros(len(table), dtype=torch.int64)
    while weights.any() and (source := source_of(weights)):
        before = found
        for batch in in_batches(source, count, batch_size(side)):
            found = (found + groups[batch.rows.cpu()].bincount(minlength=len(table))).clamp(max=FEWEST_A_LABEL)
            yield batch
        if found.equal(before):  # a generator that is not told the label may never draw it
            return
        weights = weights * (found[groups] < FEWEST_A_LABEL)


class Encoded(NamedTuple):
    latents: Tensor
    rows: Tensor
    error: float  # the student's, on those images


def _images_for_prior(state: State, memory: Memory) -> int:
    """Kernels take time to draw and room in the export, so a memory gets at most two for each image it has learnt."""
    if not memory.kernel_prior:
        return PRIOR_IMAGES
    learnt = sum(domain.images for domain in memory.contents.domains)
    return max(FEWEST_KERNELS, min(PRIOR_IMAGES, 2 * learnt, KERNELS_IN_ALL // len(state.memories)))


def encoded_replay(state: State, memory: Memory, source_of: Callable[[Tensor], Source | None]) -> Encoded | None:
    """None where the memory has no images to give."""
    student, table = state.student, state.table()
    weights = table.weights([memory.contents.id], withheld=True)
    latents, rows, errors = [], [], []
    with evaluating():
        for batch in covering(source_of, weights, _images_for_prior(state, memory), table, state.config.size):
            latents.append(student.encode(batch.images))
            errors.append(reconstruction_error(student.decoder(latents[-1]), batch.images))
            rows.append(batch.rows)
    return Encoded(torch.cat(latents).cpu(), torch.cat(rows).cpu(), float(torch.cat(errors).mean())) if rows else None


def fit_priors(state: State, memories: Iterable[Memory], log: Log, real: Stored | None = None) -> None:
    """On replayed images wherever there are any, so that the prior holds nothing of single real ones."""
    replay = state.replay()

    def source_of(weights: Tensor) -> Source | None:
        return replay.of(weights) or (real.among(weights > 0) if real else None)

    with log.timing("prior"):
        for memory in memories:
            if encoded := encoded_replay(state, memory, source_of):
                log.record.setdefault("replay_mse", {})[str(memory.contents.id)] = encoded.error
                if not memory.replays_prior:
                    state.student.prior.fit(encoded.latents, encoded.rows, replay.table, memory.kernel_prior)


def refit_other_priors(state: State, memory: Memory, task: Task) -> None:
    """The student has moved, and with it the latents of the other memories' images. A stream waits for a change."""
    if task.ends_domain:
        fit_priors(state, [other for other in state.memories if other is not memory], task.log)
