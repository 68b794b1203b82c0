"""Drawing new images from a state."""

import itertools

import torch
from torch import Tensor

from fastlife.data.tensors import batch_size
from fastlife.errors import InputError
from fastlife.inference import chosen_memories
from fastlife.replay.table import Table
from fastlife.state import State, evaluating
from fastlife.students.sharpening import sharpening_for
from fastlife.training import draws
from fastlife.types import Label


def decode(state: State, latents: Tensor) -> Tensor:
    state.require_learnt()
    width = state.student.latent_width
    if latents.ndim != 2 or latents.shape[1] != width:
        raise InputError(f"the latents are {list(latents.shape)}; give [n, {width}], as encode returns them")
    with evaluating():
        parts = latents.split(batch_size(state.config.size))
        return torch.cat([state.student.decoder(part.to(state.device)).cpu() for part in parts]).contiguous()


def weights_for(state: State, table: Table, expert: int | None = None, label: Label | None = None) -> Tensor:
    """For each row. What is withheld from replay is drawn only where it is asked for, or nothing else is left."""
    ids = [memory.contents.id for memory in chosen_memories(state, expert)]
    replayed, everything = table.weights(ids), table.weights(ids, withheld=True)
    if label is None:
        return replayed if replayed.any() else everything
    has_label = table.label == state.label_index(label)
    own = everything * has_label
    if not own.any():  # only a handful of images have had it
        for domain in table.domain[has_label & table.rare].unique().tolist():
            rows = table.substitutes(domain)
            own[rows] = everything[rows]
    return own


def drawable_labels(state: State, expert: int | None = None) -> list[Label]:
    """Those that are replayed under their own name."""
    table = state.table()
    return list(itertools.compress(state.labels, (table.by_label(weights_for(state, table, expert)) > 0).tolist()))


def sample(
    state: State, count: int, expert: int | None, label: Label | None, teacher: bool, seed: int | None
) -> Tensor:
    if not 1 <= count <= 10**6:
        raise InputError(f"cannot sample {count} images; ask for 1 to 1,000,000")
    replay, prior = state.replay(), state.student.prior
    weights = weights_for(state, replay.table, expert, label)
    probabilities = weights if teacher else prior.probabilities(weights, replay.table)
    if not probabilities.any():
        if expert is None:
            raise InputError(f"no expert draws the label {label!r}: it was pruned, or never generated; learn it again")
        raise InputError(f"expert {expert} has not learnt the label {label!r}; leave one of the two out")
    with evaluating(), draws.seeded(state.device, draws.fresh_seed() if seed is None else seed):
        if not teacher:
            images, sharpening = decode(state, prior.sample(count, probabilities)[0]), sharpening_for(state.config)
            return sharpening(images) if sharpening else images
        source = replay.of(weights) if state.memory_kind.is_expert else None
        if source is None:
            raise InputError(f"the experts of {state.config.method} generate nothing; sample the student")
        return torch.cat([source(len(part)).images.cpu() for part in torch.arange(count).split(256)]).contiguous()


def interpolate(state: State, first: Tensor, last: Tensor, steps: int) -> Tensor:
    """[pairs, steps, C, H, W] along the straight paths between latents (eq. 5.19)."""
    path = torch.lerp(first[:, None], last[:, None], torch.linspace(0, 1, steps)[:, None])
    return decode(state, path.flatten(0, 1)).unflatten(0, (len(first), steps))
