"""Ending an expert's training: fitting what it and its echo are sampled from."""

import torch

from fastlife.data.tensors import batch_size
from fastlife.memories import Memory
from fastlife.memories.echo import BREADTH, Echo
from fastlife.memories.experts import ExpertSettings
from fastlife.replay.batches import Batches
from fastlife.replay.table import Batch, Table
from fastlife.state import State, evaluating
from fastlife.students import ConditionalAutoencoder

EXAMPLES = 4096  # at 32 pixels, and fewer of larger images


def examples(state: State, batches: Batches) -> list[Batch]:
    """Drawn as in training, and regrouped into batches of the size that suits inference."""
    side = state.config.size
    images, rows = zip(*(batches() for _ in range(max(1, EXAMPLES * 32 // side // batches.size))), strict=True)
    return list(map(Batch, torch.cat(images).split(batch_size(side)), torch.cat(rows).split(batch_size(side))))


def fit_echo(state: State, expert: Memory, drawn: list[Batch], table: Table, breadth: float = BREADTH) -> None:
    """A decoder that reads a condition has no echo."""
    student, contents = state.student, expert.contents
    if not state.config.of(ExpertSettings).echo or isinstance(student, ConditionalAutoencoder) or not expert.is_expert:
        return
    position_of_row = torch.zeros(len(table), dtype=torch.int64)
    position_of_row[table.rows(torch.tensor([c.id for c in contents.clusters]))] = torch.arange(len(contents.clusters))
    latents = torch.cat([student.encode(batch.images) for batch in drawn])
    contents.echo = Echo(student.decoder, student.z_width).to(state.device)
    contents.echo.fit(
        latents, position_of_row[torch.cat([batch.rows for batch in drawn]).cpu()], contents.latents, breadth
    )


def freeze(state: State, expert: Memory, batches: Batches) -> None:
    """Ends the expert's training on these batches."""
    if batches and expert.is_expert:
        with evaluating():
            drawn = examples(state, batches)
            expert.drop_pool()
            expert.freeze(drawn, batches.table)
            fit_echo(state, expert, drawn, batches.table)
