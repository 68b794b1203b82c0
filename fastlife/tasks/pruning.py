"""Keeping the teacher within its budget of experts."""

from fastlife.growth.pruning import PruningSettings, expert_to_remove, pair_to_merge
from fastlife.memories import Memory
from fastlife.memories.experts import ExpertSettings
from fastlife.state import State
from fastlife.tasks.classifiers import solver_objective
from fastlife.tasks.freezing import freeze
from fastlife.tasks.priors import encoded_replay
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.training import distributed
from fastlife.training.trainer import Trainer


def retrain(state: State, expert: Memory, rehearsal: Rehearsal, name: str, trainer: Trainer) -> None:
    """Trains an expert and its solver on replay alone."""
    batches = rehearsal.for_expert(expert)
    trainer.fit(name, expert.objective(batches), solver_objective(expert, rehearsal))
    freeze(state, expert, batches)


def merge(state: State, leaving: Memory, staying: Memory, steps: int | None, trainer: Trainer) -> None:
    """The one that stays learns the replay of both, so no domain is lost."""
    replay = state.replay()
    state.memories.drop_optimisers(keeping=trainer.log.record["expert"])
    weights = replay.table.weights([leaving.contents.id, staying.contents.id], withheld=True)
    staying.contents.absorb(leaving.contents, state.config.of(ExpertSettings).conditional)
    state.memories.drop(leaving)
    steps = steps or trainer.settings.steps_for(sum(domain.images for domain in staying.contents.domains))
    retrain(state, staying, Rehearsal.of_replay(state.config, replay, state.table(), weights, steps), "merge", trainer)


def remove(state: State, memory: Memory) -> None:
    state.memories.drop(memory)
    state.student.prior.keep(state.table().id)
    for domain in memory.contents.domains:
        state.student.retire(domain.id)


def keep_only(state: State, ids: list[int]) -> None:
    """Drops the other memories, with the records of their tasks."""
    for memory in [memory for memory in state.memories if memory.contents.id not in ids]:
        remove(state, memory)
    held = {name for memory in state.memories for name in memory.contents.tasks}
    state.sources = {key: source for key, source in state.sources.items() if source["task"] in held}
    state.gaussians = state.gaussians.without_tasks({task["name"] for task in state.tasks} - held)
    state.set_labels(state.labels_held(cluster for memory in state.memories for cluster in memory.contents.clusters))
    state.tasks = [task for task in state.tasks if task["name"] in held and task["expert"] in state.memories.domains]


def prune(state: State, spared: Memory, steps: int | None, trainer: Trainer) -> None:
    """Algorithm 8. Experts that translate are spared too, since pairs cannot be replayed."""
    settings = state.config.of(PruningSettings)
    while len(state.memories) > settings.max_experts and spared.is_expert:
        frozen = [memory for memory in state.memories if memory is not spared and not memory.contents.translator]
        if len(frozen) < 2:
            return
        if settings.pruning == "merge":
            leaving, staying = (frozen[position] for position in distributed.agreed(pair_to_merge(frozen)))
            merge(state, leaving, staying, steps, trainer)
            into = staying.contents.id
        else:
            encodings = [encoded_replay(state, memory, state.replay().of) for memory in frozen]
            leaving = frozen[distributed.agreed(expert_to_remove([own.latents for own in encodings if own]))]
            remove(state, leaving)
            into = None
        trainer.log.record.setdefault("pruned", []).append({"expert": leaving.contents.id, "into": into})
