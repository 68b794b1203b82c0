"""A new student from the memories alone."""

from fastlife.errors import InputError
from fastlife.memories import Replay
from fastlife.state import State, evaluating
from fastlife.tasks.classifiers import classifier_objective
from fastlife.tasks.freezing import examples, fit_echo
from fastlife.tasks.planning import ignore_rare_labels
from fastlife.tasks.priors import encoded_replay
from fastlife.tasks.rehearsal import Rehearsal
from fastlife.training.trainer import Trainer

MOST_TASKS = 8  # a rebuilt student gets the updates of its domains' tasks, up to this many of the longest


def require_replay(state: State, replay: Replay) -> None:
    for memory in state.memories:
        if replay.of(replay.table.weights([memory.contents.id], withheld=True)) is None:
            raise InputError(
                f"this run cannot replay {', '.join(memory.contents.tasks)}, so no student can be rebuilt; "
                "learn a new run from the images that you want it to know"
            )


def rebuild_student(state: State, steps: int | None, trainer: Trainer) -> None:
    """The old student serves only where it is the memory itself. Nothing of its weights is carried over."""
    replay, settings = state.replay(), trainer.settings
    table = replay.table
    require_replay(state, replay)
    usual = sum(settings.steps_for(domain.images) for domain in state.memories.domains.values())
    steps = steps or min(usual, MOST_TASKS * settings.max_steps)
    weights = table.weights(rare=True) if table.weights().any() else table.weights(withheld=True, rare=True)
    rehearsal = Rehearsal.of_replay(state.config, replay, table, weights, steps)

    student = state.student = state.new_student()
    state.method_module = state.new_method_module()
    state.grow()
    ignore_rare_labels(state, table)
    for expert in set(range(state.memories.issued)) - set(state.memories.ids):
        student.retire(expert)
    batches = rehearsal.for_student()
    with evaluating():
        student.decoder.start_at(batches().images)
    trainer.fit("student", student.objective(batches))
    rehearsal.steps = min(steps, settings.max_steps)
    trainer.fit("classifier", classifier_objective(state, rehearsal))

    with trainer.log.timing("prior"):
        everything = Rehearsal.of_replay(state.config, replay, table, table.weights(withheld=True), 1)
        for memory in state.memories:
            encoded = encoded_replay(state, memory, replay.of)
            assert encoded is not None
            student.prior.fit(encoded.latents, encoded.rows, table, memory.kernel_prior)
            if memory.contents.echo:  # it is a copy of the old decoder, which knew other tasks too
                with evaluating():
                    own = everything.for_student(table.expert == memory.contents.id)
                    fit_echo(state, memory, examples(state, own), table, breadth=1.0)
