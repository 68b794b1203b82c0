"""Removing tasks or labels for good. A network that has learnt them is replaced by one that learns the rest."""

from collections.abc import Callable, Sequence

import torch

from fastlife.errors import InputError, unknown
from fastlife.features import extractors
from fastlife.memories import Memory
from fastlife.memories.contents import Domain
from fastlife.memories.experts import ExpertSettings
from fastlife.memories.reservoir import Reservoir
from fastlife.memories.vae import VaeSettings
from fastlife.ops import Moments
from fastlife.replay.table import POOL, Cluster
from fastlife.state import State, evaluating
from fastlife.tasks.pruning import retrain
from fastlife.tasks.rebuilding import rebuild_student, require_replay
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.training.trainer import Trainer
from fastlife.types import Label, Record

SIGNATURE_IMAGES = 2048


def _clusters(state: State) -> list[Cluster]:
    return [cluster for memory in state.memories for cluster in memory.contents.clusters]


def _is_divisible(state: State, memory: Memory) -> bool:
    """Whether it can replay some of its clusters without the others."""
    told_the_cluster = state.config.of(ExpertSettings).conditional or not memory.is_expert
    return told_the_cluster and not memory.contents.translator and not state.config.of(VaeSettings).shared_trunk


def inseparable(state: State, names: set[str]) -> list[str]:
    """The other tasks that a generator has learnt as one with these."""
    groups = [set(cluster.tasks) for cluster in _clusters(state)]
    groups += [set(memory.contents.tasks) for memory in state.memories if not _is_divisible(state, memory)]
    everything = [task["name"] for task in state.tasks]
    if state.config.of(VaeSettings).shared_trunk and everything[0] in names:  # every component holds its trunk
        groups.append(set(everything))
    reached = set(names)
    while more := set().union(*(group for group in groups if group & reached)) - reached:
        reached |= more
    return [name for name in dict.fromkeys(everything) if name in reached - names]


def _signature_from_replay(state: State, domain: Domain) -> None:
    """The real images' signature is a sum, from which a part cannot be taken."""
    replay = state.replay()
    source = replay.of(replay.table.weights(withheld=True) * (replay.table.domain == domain.id))
    assert source is not None
    with evaluating():
        batches = [source(256).images for _ in range(SIGNATURE_IMAGES // 256)]
        for name in domain.signature:
            domain.signature[name] = Moments.of(
                torch.cat([extractors.extract(state.extractors[name], x) for x in batches])
            )


def _relearn(state: State, memory: Memory, steps: int | None, trainer: Trainer) -> None:
    """If it is an expert, a new one takes its place, and learns the replay of its remaining clusters."""
    replay, contents = state.replay(), memory.contents
    contents.renew_codes(state.config.of(ExpertSettings).conditional)
    if not memory.is_expert:
        return
    fresh = state.memories.put_empty(contents.id)
    fresh.contents, contents.solver, contents.optimiser_states = contents, None, {}
    state.grow()
    weights = replay.table.weights([contents.id], withheld=True)
    steps = steps or trainer.settings.steps_for(sum(domain.images for domain in contents.domains))
    rehearsal = Rehearsal.of_replay(state.config, replay, state.table(), weights, steps)
    with evaluating():
        fresh.start_at(rehearsal.for_expert(fresh)().images)
    retrain(state, fresh, rehearsal, f"expert {contents.id}", trainer)


def _drop_clusters(
    state: State, goes: Callable[[Cluster], bool], labels: list[Label], steps: int | None, trainer: Trainer
) -> None:
    """`labels` are those that remain."""
    require_replay(state, state.replay())
    touched = {cluster.domain for cluster in _clusters(state) if goes(cluster) and not cluster.rare}
    changed = [memory for memory in state.memories if any(domain.id in touched for domain in memory.contents.domains)]
    for memory in list(state.memories):
        memory.contents.drop_clusters(goes)
        if isinstance(memory, Reservoir):
            ids = torch.tensor([cluster.id for cluster in memory.contents.clusters], device=state.device)
            memory.keep(torch.isin(memory.clusters, ids))
        if not memory.contents.domains:
            state.memories.drop(memory)
    if not len(state.memories):
        tasks = ", ".join(task["name"] for task in state.tasks)
        raise InputError(f"too few images would be left for any generator to draw; forget {tasks} whole")
    state.set_labels(labels)
    state.student.prior.keep(state.table().id)
    for id, domain in state.memories.domains.items():
        if id in touched:
            _signature_from_replay(state, domain)
    for memory in changed:
        if memory.contents.domains:
            _relearn(state, memory, steps, trainer)
    rebuild_student(state, steps, trainer)


def _without_traces(state: State, task: Record) -> Record:
    """A remaining task's record, without what it says of labels and experts that have gone."""
    known, domains = set(map(str, state.labels)), state.memories.domains
    scores = {expert: score for expert, score in zip(task["experts"], task["scores"], strict=True) if expert in domains}
    task = task | {"experts": list(scores), "scores": list(scores.values())}
    if "replay_mse" in task:
        task["replay_mse"] = {expert: mse for expert, mse in task["replay_mse"].items() if int(expert) in domains}
    if "pruned" in task:
        task["pruned"] = [own for own in task["pruned"] if own["into"] is None or own["expert"] in domains]
    classes = [dict(entry) for entry in task.get("classes", []) if str(entry["label"]) in known]
    for entry in classes:
        if "close_to" in entry:
            entry["close_to"] = [label for label in entry["close_to"] if str(label) in known]
    return task | {"classes": classes}


def _finish(
    state: State, goes: Callable[[Cluster], bool], labels: list[Label], steps: int | None, trainer: Trainer
) -> None:
    if not state.tasks:
        state.clear()
    elif state.parts.generative:
        _drop_clusters(state, goes, labels, steps, trainer)
    else:
        state.labels = labels
    state.tasks = [_without_traces(state, task) for task in state.tasks]
    state.erasures += 1


def _drop_records(state: State, names: set[str]) -> None:
    state.tasks = [task for task in state.tasks if task["name"] not in names]
    state.sources = {key: source for key, source in state.sources.items() if source["task"] not in names}
    for domain in state.memories.domains.values():
        domain.tasks = [name for name in domain.tasks if name not in names]


def require_tasks(state: State, names: Sequence[str]) -> None:
    learnt = dict.fromkeys(task["name"] for task in state.tasks)
    for name in names:
        if name not in learnt:
            raise unknown("task", name, learnt)
    if others := inseparable(state, set(names)):
        raise InputError(
            f"one generator has learnt {', '.join(names)} together with {', '.join(others)}, and cannot tell them "
            "apart; forget those too"
        )


def forget_tasks(state: State, names: Sequence[str], steps: int | None, trainer: Trainer) -> None:
    require_tasks(state, names)
    gone = set(names)
    for domain in state.memories.domains.values():
        records = [task for task in state.tasks if task["name"] in gone and task["name"] in domain.tasks]
        domain.images = max(1, domain.images - sum(task["images"] for task in records))
    _drop_records(state, gone)
    state.gaussians = state.gaussians.without_tasks(gone)

    def goes(cluster: Cluster) -> bool:
        return set(cluster.tasks) <= gone

    remaining = (cluster for cluster in _clusters(state) if not goes(cluster))
    _finish(state, goes, state.labels_held(remaining), steps, trainer)


def forget_label(state: State, label: Label, steps: int | None, trainer: Trainer) -> None:
    name = str(state.labels[state.label_index(label)])
    for memory in state.memories:
        own = {cluster.label for cluster in memory.contents.clusters}
        if name in own and len(own) > 1 and not _is_divisible(state, memory):
            tasks = ", ".join(memory.contents.tasks)
            raise InputError(f"expert {memory.contents.id} cannot leave {name} out of its images; forget {tasks}")
    pooled_in = {cluster.domain for cluster in _clusters(state) if cluster.label == name and cluster.rare}

    def goes(cluster: Cluster) -> bool:
        return cluster.label == name or (cluster.label == POOL and cluster.domain in pooled_in)

    state.gaussians = state.gaussians.without_label(name)
    counts = {task["name"]: 0 for task in state.tasks}
    for task in state.tasks:
        count = sum(entry["images"] for entry in task.get("classes", []) if str(entry["label"]) == name)
        task["images"] -= count
        counts[task["name"]] += count
    for source in state.sources.values():
        source["reduced"] = source.get("reduced") or bool(counts.get(source["task"]))
    remaining = {task for cluster in _clusters(state) if not goes(cluster) for task in cluster.tasks}
    remaining |= {task for task, _ in state.gaussians.sums}
    _drop_records(state, {task["name"] for task in state.tasks} - remaining)
    _finish(state, goes, [own for own in state.labels if str(own) != name], steps, trainer)
