"""What a state says of images. Each function returns one that maps a batch on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastlife.errors import InputError
from fastlife.growth.novelty import Novelty
from fastlife.memories import Memory
from fastlife.memories.mixture import Mixture
from fastlife.state import State

Function = Callable[[Tensor], Tensor]


def chosen_memories(state: State, expert: int | None) -> list[Memory]:
    """That one, or all."""
    state.require_learnt()
    if expert is None:
        return list(state.memories)
    if expert not in state.memories.ids:
        raise InputError(f"there is no expert {expert}; the run has {', '.join(map(str, state.memories.ids))}")
    return [state.memories[expert]]


def mixture(state: State, expert: int | None = None) -> Mixture:
    return Mixture(chosen_memories(state, expert), state.table())


def reconstructor(state: State, teacher: bool = False, expert: int | None = None) -> Function:
    if teacher or expert is not None:
        components = mixture(state, expert)
        return lambda x: components(x).images
    return lambda x: state.student.decoder(state.student.encode(x))


def labeller(state: State, teacher: bool = False, expert: int | None = None) -> Function:
    """To the indices of labels, which are negative where the teacher knows none."""
    if teacher or expert is not None:
        components = mixture(state, expert)
        return lambda x: components.table.label_of(components(x).rows)
    classifier = state.student.classifier
    assert classifier is not None
    return lambda x: classifier(x).argmax(1)


def task_inference(state: State, teacher: bool = False) -> Function:
    """To the ids of experts. The student's head has an output for each domain, which counts for its holder."""
    if teacher:
        components = mixture(state)
        return lambda x: components.table.expert_of(components(x).rows)
    student, ids = state.student, torch.tensor(state.memories.ids, device=state.device)
    holds = torch.zeros(state.memories.issued, len(ids), device=state.device)
    for position, memory in enumerate(state.memories):
        holds[[domain.id for domain in memory.contents.domains], position] = 1

    def likeliest(x: Tensor) -> Tensor:
        probabilities = student.expert_head(student.encode(x)[:, : student.z_width]).softmax(1)
        return ids[(probabilities @ holds).argmax(1)]

    return likeliest


def novelty(state: State, domains: list[int] | None = None) -> Novelty:
    """Against these domains, or all."""
    state.require_learnt()
    held = state.memories.domains
    return Novelty([held[domain].signature["appearance"] for domain in domains or held]).to(state.device)
