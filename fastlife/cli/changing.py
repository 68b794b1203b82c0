"""Commands that change what a run knows, with no images."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, printable, progress, reporting_interruption
from fastlife.errors import InputError
from fastlife.runs import RunFolder
from fastlife.runs.summary import summary


def _confirm(question: str) -> None:
    try:
        agreed = typer.confirm(printable(question), err=True)
    except typer.Abort:
        print(file=sys.stderr)
        agreed = False
    if not agreed:
        raise InputError("nothing was forgotten; answer y, or give --yes")


def forget(
    run: options.Run,
    task: Annotated[
        list[str] | None, Option(metavar="NAME", help="A task, as status names it; repeat for more.")
    ] = None,
    labels: Annotated[list[str] | None, Option("--label", help="A label, in every task.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    steps: options.Retraining = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Remove a task or a label for good: from the model, the state kept for undo, the logs, and the run's report."""
    label = options.one_label(labels)
    if bool(task) == (label is not None):
        raise InputError("give either --task or --label")
    with reporting_interruption(run), RunFolder(run).locked() as folder:
        from fastlife.changes.forgetting import require_tasks

        learner = fastlife.load(run, device=device)
        if task:
            require_tasks(learner.state, task)
            what = f"the task {', '.join(task)}"
            images = sum(record["images"] for record in learner.tasks if record["name"] in task)
        else:
            entry = summary(folder)["classes"][learner.state.label_index(str(label))]
            label, images = str(entry["label"]), entry["images"]
            what = f"the label {label}"
        if not yes:
            _confirm(f"Forget {what}, of {images} images, for good? This cannot be undone.")
        with progress() as show:
            learner.forget(task or None, label, steps=steps, callbacks=[show])
        learner.write(folder)
    others = [f"{file} is not fastlife's to delete; check that it holds nothing of it" for file in folder.strangers()]
    answer(summary(folder), as_json, f"forgot {what}; export again, and delete earlier exports and backups", *others)


def rename(
    run: options.Run,
    old: str,
    new: str,
    steps: options.Retraining = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Rename the label OLD. If NEW is a label of the run too, the two become one."""
    with reporting_interruption(run), RunFolder(run).locked() as folder, progress() as show:
        learner = fastlife.load(run, device=device)
        before = len(learner.labels)
        learner.rename(old, new, steps=steps, callbacks=[show])
        learner.write(folder)
    answer(summary(folder), as_json, f"{'joined' if len(learner.labels) < before else 'renamed'} {old} to {new}")


def merge(
    out: Annotated[Path, Argument(help="A new run folder.", show_default=False)],
    runs: Annotated[list[Path], Argument(help="The runs to join. They stay as they are.", show_default=False)],
    steps: options.Retraining = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Make one new run that knows what all the RUNS know. Labels meet by name."""
    folder = RunFolder(out)
    if folder.exists():
        raise InputError(f"{out} holds a run already; name a new folder first, and then the runs to merge")
    if any(folder.path.resolve().is_relative_to(RunFolder(run).path.resolve()) for run in runs):
        raise InputError(f"{out} lies inside one of the runs; name a folder beside them")
    folder.require_free()
    with reporting_interruption(out), progress() as show:
        learners = [fastlife.load(run, device=device) for run in runs]
        merged = fastlife.merge(learners, steps=steps, callbacks=[show])
        merged.save(out)
    answer(summary(folder), as_json, f"wrote {out}, with {len(merged.tasks)} tasks and {len(merged.labels)} labels")
