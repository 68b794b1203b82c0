"""What a state says of images. Each function returns one that maps a batch on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastlife.data.images import Images
from fastlife.data.tensors import tensors
from fastlife.errors import InputError
from fastlife.growth.novelty import THRESHOLD, Novelty
from fastlife.memories import Memory
from fastlife.memories.mixture import Mixture
from fastlife.nn.network import Function
from fastlife.recognition import head
from fastlife.state import State


def chosen_memories(state: State, expert: int | None) -> list[Memory]:
    """That one, or all."""
    state.require_learnt()
    if not state.parts.generative:
        raise InputError(f"{state.config.method} has no experts; learn with method dts")
    if expert is None:
        return list(state.memories)
    if expert not in state.memories.ids:
        raise InputError(f"there is no expert {expert}; the run's ids are {', '.join(map(str, state.memories.ids))}")
    return [state.memories[expert]]


def mixture(state: State, expert: int | None = None) -> Mixture:
    return Mixture(chosen_memories(state, expert), state.table())


def reconstructor(state: State, teacher: bool = False, expert: int | None = None) -> Function:
    if teacher or expert is not None:
        components = mixture(state, expert)
        return lambda x: components(x).images
    return lambda x: state.student.decoder(state.student.encode(x))


def own_outputs(state: State) -> Callable[[Images], dict[str, Tensor]]:
    """From a batch of `Reading.batches` to its score and, where there are labels, its logits."""
    state.require_learnt()
    if state.backbone:
        model = state.head()
        return lambda images: model(torch.as_tensor(images.features))
    functions = {"score": novelty(state), "logits": state.student.classifier}
    return lambda images: {
        name: torch.cat([function(x).cpu() for x in tensors(images.pixels, state.device)])
        for name, function in functions.items()
        if function is not None
    }


def threshold(state: State) -> float:
    """The score above which an image is unknown."""
    return head.THRESHOLD if state.backbone else THRESHOLD


def teachers_labeller(state: State, expert: int | None = None) -> Function:
    """To the indices of labels, which are negative where the teacher knows none."""
    components = mixture(state, expert)
    return lambda x: components.table.label_of(components(x).rows)


def task_inference(state: State, teacher: bool = False) -> Function:
    """To the ids of experts. The student's head has an output for each domain, which counts for its holder."""
    if teacher:
        components = mixture(state)
        return lambda x: components.table.expert_of(components(x).rows)
    student, ids = state.student, torch.tensor(state.memories.ids, device=state.device)
    holds = torch.zeros(state.memories.issued, len(ids), device=state.device)
    for position, memory in enumerate(state.memories):
        holds[[memory.contents.id, *(domain.id for domain in memory.contents.domains)], position] = 1

    def likeliest(x: Tensor) -> Tensor:
        probabilities = student.expert_head(student.encode(x)[:, : student.z_width]).softmax(1)
        return ids[(probabilities @ holds).argmax(1)]

    return likeliest


def novelty(state: State, domains: list[int] | None = None) -> Novelty:
    """Against these domains, or all."""
    state.require_learnt()
    held = state.memories.domains
    return Novelty([held[domain].signature["appearance"] for domain in domains or held]).to(state.device)
