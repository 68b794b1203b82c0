"""Joining runs: the union of their memories, and a student rebuilt from it."""

import torch

from fastlife.changes.renaming import respell
from fastlife.config import adjustable
from fastlife.data.labels import reconciled
from fastlife.errors import InputError
from fastlife.memories import reservoir
from fastlife.memories.gaussian import GaussianMemory
from fastlife.memories.vae import VaeSettings
from fastlife.settings import declarations
from fastlife.state import State, free_name
from fastlife.tasks.rebuilding import require_replay
from fastlife.types import Record


def _same_backbone(first: State, second: State) -> bool:
    if first.backbone is None or second.backbone is None:
        return first.backbone is second.backbone
    ours, theirs = first.backbone.state_dict(), second.backbone.state_dict()
    # Folding batch norms rounds differently from one processor to the next.
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == theirs[name].shape and torch.allclose(ours[name], theirs[name].to(ours[name]), 1e-4, 1e-6)
        for name in ours
    )


def require_mergeable(first: State, second: State) -> None:
    for state in (first, second):
        state.require_learnt()
    ours, theirs, free = first.config.flat(), second.config.flat(), {"seed", *adjustable(declarations())}
    if ours["bits"] and theirs["bits"]:
        free.remove("bits")
    for name in ours:
        if name not in free and ours[name] != theirs.get(name):
            raise InputError(
                f"the runs differ in {name}, {ours[name]} and {theirs.get(name)}; make them with the same settings"
            )
    if not _same_backbone(first, second):
        raise InputError("the runs' backbones have different weights, so their features cannot be added")
    if sorted(first.networks.given) != sorted(second.networks.given):
        raise InputError("the runs have your own modules in different roles; make them with the same networks")
    if first.memory_kind.replays_prior:
        raise InputError(
            f"{first.config.method} keeps all of its tasks in one decoder; merge runs of dts, cgkd, gmm or gaussian"
        )
    if first.config.of(VaeSettings).shared_trunk:
        raise InputError("each run's components share a trunk of their own; make the runs with shared_trunk false")
    if both := [source["task"] for key, source in second.sources.items() if key in first.sources]:
        raise InputError(f"two of the runs have learnt {both[0]}, which would count twice; forget it in one of them")
    if first.parts.generative:
        require_replay(second, second.replay())


def _renumbered(task: Record, offset: int) -> Record:
    def moved(expert: int | None) -> int | None:
        return None if expert is None else expert + offset

    task = task | {"expert": moved(task["expert"]), "experts": [expert + offset for expert in task["experts"]]}
    if "replay_mse" in task:
        task["replay_mse"] = {str(int(expert) + offset): mse for expert, mse in task["replay_mse"].items()}
    if "pruned" in task:
        task["pruned"] = [{key: moved(expert) for key, expert in pruned.items()} for pruned in task["pruned"]]
    return task


def _rename_tasks(other: State, state: State) -> None:
    """So that none has the name of one of the state's."""
    taken, names = list(state.tasks), {}
    for task in other.tasks:
        if task["name"] not in names:
            names[task["name"]] = free_name(task["name"], taken)
        task["name"] = names[task["name"]]
        taken.append(task)
    for memory in other.memories:
        for part in [*memory.contents.domains, *memory.contents.clusters]:
            part.tasks = [names.get(name, name) for name in part.tasks]  # type: ignore[attr-defined]
    for source in other.sources.values():
        source["task"] = names[source["task"]]
    other.gaussians = GaussianMemory(
        {(names[task], labelled): own for (task, labelled), own in other.gaussians.sums.items()}
    )


def absorb(state: State, other: State) -> None:
    """Moves the other's memories here, under new ids. Labels meet by name. The student has yet to be rebuilt."""
    _rename_tasks(other, state)
    state.config = state.config.changed(bits=state.config.bits or other.config.bits)
    spelt = [label for label in reconciled(state.labels, other.labels) if label is not None]
    respell(other, dict(zip(map(str, other.labels), spelt, strict=True)))
    other.labels = spelt
    known = set(map(str, state.labels))
    labels = state.labels + [label for label in dict.fromkeys(spelt) if str(label) not in known]
    for own in (state, other):
        own.set_labels(list(labels))

    offset, first_cluster = state.memories.issued, state.memories.next_cluster_id()
    for memory in other.memories:
        memory.contents.renumber(offset, first_cluster)
        if isinstance(memory, reservoir.Reservoir):
            memory.clusters += first_cluster
        state.memories.put(memory)
    state.memories.issued += other.memories.issued
    if stores := reservoir.reservoirs(list(state.memories)):
        reservoir.trim(stores, state.config.of(reservoir.ReservoirSettings).reservoir)
    state.gaussians = state.gaussians.plus(other.gaussians.sums.items())
    state.tasks += [_renumbered(task, offset) for task in other.tasks]
    state.sources |= other.sources
