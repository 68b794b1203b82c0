"""A state as JSON and tensors, and back. docs/run-format.md describes both."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastlife.config import FOR_PHOTOS
from fastlife.errors import InputError
from fastlife.memories.echo import Echo
from fastlife.memories.experts import ExpertSettings
from fastlife.memories.gaussian import GaussianMemory
from fastlife.memories.translator import Translator
from fastlife.runs.folder import PARTS
from fastlife.state import State
from fastlife.training.adam import Trainable


class Snapshot(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _weights(state: State) -> dict[str, Tensor]:
    modules = state.modules
    return dict(modules.named_parameters()) | dict(modules.named_buffers())


def _trainables(state: State) -> dict[str, Trainable]:
    return {path: module for path, module in state.modules.named_modules() if isinstance(module, Trainable)}


def parameter_counts(state: State) -> dict[str, int]:
    modules = state.modules
    parts = {"student": getattr(modules, "student", None), "teacher": modules["memories"], "backbone": state.backbone}
    return {name: 0 if part is None else sum(p.numel() for p in part.parameters()) for name, part in parts.items()}


def snapshot(state: State) -> Snapshot:
    """A copy on the CPU."""
    description = {
        "config": state.config.flat(),
        "labels": state.labels,
        "tasks": state.tasks,
        "sources": state.sources,
        "revision": state.revision,
        "memories": [memory.contents.describe() for memory in state.memories],
        "gaussians": state.gaussians.describe(),
        "erasures": state.erasures,
        "issued": state.memories.issued,
        "networks": sorted(state.networks.given),
        "parameters": parameter_counts(state),
    }
    tensors = {f"weights/{name}": tensor for name, tensor in _weights(state).items()}
    for memory in state.memories:
        tensors |= {f"signatures/{name}": tensor for name, tensor in memory.contents.signature_tensors()}
    for path, owner in _trainables(state).items():
        for name, moments in owner.optimiser_states.items():
            tensors |= {f"optimisers/{path}/{name}/{key}": tensor for key, tensor in moments.items()}
    copies = {n: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()}
    # These never change in place, so they need no copy, and a run keeps each in a file of its own.
    lasting = {f"{PARTS}gaussians.{name}": tensor for name, tensor in state.gaussians.tensors().items()}
    if state.backbone:
        lasting |= {f"{PARTS}backbone/{name}": tensor for name, tensor in state.backbone.state_dict().items()}
    return Snapshot(copy.deepcopy(description), copies | lasting)


def _require_networks(state: State, roles: list[str]) -> None:
    if roles == sorted(state.networks.given):
        return
    if not roles:
        raise InputError("this run was made with fastlife's own networks; leave networks out")
    wanted = ", ".join(f'"{role}": ...' for role in roles)
    raise InputError(f"this run has your own modules; open it in Python with fastlife.load(run, networks={{{wanted}}})")


def _load_weights(state: State, saved: Mapping[str, Tensor]) -> None:
    own = _weights(state)
    differing = set(saved.keys() ^ own.keys())
    for name, tensor in own.items():
        if name in saved and saved[name].shape == tensor.shape:
            tensor.data.copy_(saved[name])
        elif name in saved and not isinstance(tensor, nn.Parameter):  # a buffer with a row for each of something
            tensor.data = saved[name].to(tensor.device, copy=True)
        else:
            differing.add(name)
    if differing:
        raise InputError(f"the saved weights do not fit the networks at {min(differing)}; give your own as before")


def _load_backbone(state: State, saved: Mapping[str, Tensor]) -> None:
    try:
        if state.backbone:
            state.backbone.load_state_dict(saved)
    except RuntimeError as error:
        raise InputError(
            "the saved weights do not fit the backbone; give the module that the run was made with"
        ) from error


def restore(state: State, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The state keeps its own settings, but for those that learning has fixed."""
    _require_networks(state, description["networks"])
    saved = description["config"]
    if FOR_PHOTOS not in saved:
        chosen = {name: saved[name] for name in state.config.parts.get(FOR_PHOTOS, ()) if name in saved}
        state.config = state.config.settled(photos=False).changed(**chosen)
    state.config = state.config.changed(features=saved["features"])
    if state.backbone is None and saved["backbone"] != "auto":
        state.use_backbone(saved["backbone"], download=False)
        _load_backbone(state, _under(f"{PARTS}backbone/", tensors))
    state.reset()
    state.erasures = description["erasures"]
    state.gaussians = GaussianMemory.restored(description["gaussians"], _under(f"{PARTS}gaussians.", tensors))
    state.labels, state.tasks = description["labels"], description["tasks"]
    state.sources, state.revision = description["sources"], description["revision"]
    state.memories.issued = description["issued"]
    signatures = _under("signatures/", tensors)
    with state.seeded("restore"):
        for described in description["memories"]:
            contents = state.memories.put_empty(described["id"]).contents
            contents.restore(described, signatures)
            if described["echo"]:
                contents.echo = Echo(state.student.decoder, state.student.z_width).to(state.device)
            if described["translator"]:
                contents.translator = Translator(state.networks, state.config.of(ExpertSettings).width)
        if state.parts.generative:
            state.grow()
    _load_weights(state, _under("weights/", tensors))
    owners = _trainables(state)
    for name, tensor in _under("optimisers/", tensors).items():
        path, optimiser, key = name.split("/")
        owners[path].optimiser_states.setdefault(optimiser, {})[key] = tensor


def copy_of(state: State, backend: str | None = None) -> State:
    environment = dataclasses.replace(state.environment, backend=backend or state.environment.backend)
    twin = State(state.config, environment, state.parts)
    restore(twin, *snapshot(state))
    return twin


@contextlib.contextmanager
def changing(state: State) -> Iterator[None]:
    """One seeded change of the state, taken back if it does not finish."""
    before = snapshot(state)
    try:
        with state.seeded(state.revision), torch.cuda.device(state.device if state.device.type == "cuda" else -1):
            yield
        for memory in state.memories:
            memory.drop_pool()
        state.revision += 1
    except BaseException:
        restore(state, *before)
        raise
