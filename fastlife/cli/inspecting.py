"""Commands that change a run, or say what is in it."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import fastlife
from fastlife import config as settings
from fastlife.cli import options
from fastlife.cli.output import answer, printable, progress, table
from fastlife.errors import InputError
from fastlife.runs import RunFolder, recovery
from fastlife.runs.folder import LOG
from fastlife.runs.summary import explain, memorisation_notice, summary
from fastlife.training.launch import is_first


def learn(
    run: options.Run,
    sources: options.Sources,
    method: Annotated[str | None, Option(help=f"{options.METHODS}  [default: dts]")] = None,
    labels: Annotated[bool, Option("--labels", help="Learn the labels too: sub-folders, or y beside x.")] = False,
    steps: Annotated[int | None, Option(help="Updates a task.  [default: by the number of images]")] = None,
    size: Annotated[int | None, Option(help="Image side: 32, 64 or 128.  [default: 32]")] = None,
    channels: Annotated[int | None, Option(help="3 for colour, 1 for grey.  [default: 3]")] = None,
    seed: Annotated[int | None, Option(help="Fixes every random number.  [default: 0]")] = None,
    preset: Annotated[str | None, Option(help="default, or paper for the published method.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="One setting; repeat for more.")
    ] = None,
    targets: Annotated[list[str] | None, Option(help="For gmm: a source's paired images; one for each source.")] = None,
    withhold: Annotated[
        list[str] | None, Option(metavar="LABEL", help="Stop replaying this label; repeat for more.")
    ] = None,
    again: Annotated[bool, Option("--again", help="Learn a source even if the run has learnt it already.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to RUN/tensorboard.")] = False,
    checkpoint_seconds: Annotated[float, Option(min=0, max=60, help="Time between checkpoints.")] = 30,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.  [default: auto]")] = None,
    backend: Annotated[str | None, Option(help="auto, reference, cpp or triton.  [default: auto]")] = None,
    as_json: options.Json = False,
) -> None:
    """Create RUN or continue it. Each source is one task; for cgkd they form one stream.

    After an interruption, the same command resumes. A source that the run has learnt already is passed over.
    """
    flags = {"method": method, "size": size, "channels": channels, "seed": seed, "preset": preset}
    flags |= {"labels": labels or None, "steps": steps, "device": device, "backend": backend}
    given = (settings.read_toml(config) if config else {}) | dict(map(settings.assignment, set_ or []))
    given |= {name: value for name, value in flags.items() if value is not None}
    for_call = {name: given.pop(name) for name in settings.defaults(settings.Call) if name in given}
    call, folder = settings.Call(**settings.checked(for_call, [settings.Call])), RunFolder(run)
    if targets and len(targets) != len(sources):
        raise InputError(f"there are {len(sources)} sources and {len(targets)} --targets; give one for each source")

    first = is_first()
    with _reporting_interruption(run), contextlib.ExitStack() as stack:
        if locked := first and folder.path.exists():  # a new folder is made only once the sources have been read
            stack.enter_context(folder.locked(create=True))
            stack.enter_context(folder.announcing(" + ".join(sources)))

        from fastlife.learning import Request
        from fastlife.resuming import learn_into, require_learnable
        from fastlife.settings import continued
        from fastlife.training import distributed, logs

        where: dict[str, Any] = {"device": call.device, "backend": call.backend}
        if folder.origin():  # a run that has learnt nothing yet takes any settings
            given = continued(folder.manifest()["current"]["learner"]["config"], given, run).flat()
        learner = fastlife.create(**where, **given)
        stack.enter_context(distributed.launched(learner.device))
        distributed.require_same(folder.origin(), f"do not share {run}; put the run where every process sees it")
        show, tasks = stack.enter_context(progress(first)), []
        with distributed.failing_together():
            for source, paired in zip(sources, targets or [None] * len(sources), strict=True):  # type: ignore[list-item]
                show({"event": "busy", "name": f"reading {source}"})
                tasks.append(learner.reader.read(source, call.labels or None, targets=paired))
            require_learnable(learner.state, tasks)
            if first and not locked:
                stack.enter_context(folder.locked(create=True))
        if distributed.agreed(folder.origin()):
            kept = {name: value for name, value in learner.config.flat().items() if name != "features"}
            learner = fastlife.load(run, **where, **kept)
        callbacks: list[Any] = [show, logs.JsonLines(folder.path / LOG)] if first else []
        callbacks += [logs.TensorBoard(folder.path / "tensorboard")] if first and tensorboard else []
        request = Request(call.steps or None, withhold or (), callbacks)
        records = learn_into(folder, learner.state, learner.origins, tasks, request, checkpoint_seconds, again)
    if first:
        answer(summary(folder), as_json, *_task_table(records) if records else [f"{run} has nothing new to learn"])


@contextlib.contextmanager
def _reporting_interruption(run: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"interrupted; {printable(run)} is intact, and the same command resumes", file=sys.stderr)
        raise Exit(130) from None


def _task_table(tasks: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            t["name"] + (f" from image {t['start']}" if t.get("start") else ""),
            t["images"],
            t["steps"],
            t["decision"],
            t["expert"],
            "{db:.1f} +-{error:.1f}".format(**t["memorisation"]) if "memorisation" in t else "",
            explain(t),
        ]
        for t in tasks
    ]
    pruned = [
        f"expert {p['expert']} was " + ("removed" if p["into"] is None else f"merged into expert {p['into']}")
        for task in tasks
        for p in task.get("pruned", [])
    ]
    notices = list(filter(None, map(memorisation_notice, tasks)))
    return table(["task", "images", "steps", "decision", "expert", "gap, dB", "why"], rows) + pruned + notices


def check(
    run: options.Run,
    source: options.Source,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    as_json: options.Json = False,
) -> None:
    """Say whether SOURCE would get a new expert, and why. Changes nothing."""
    decision = fastlife.load(run, device=device, backend=backend).check(source)
    scores = table(["expert", "score"], zip(decision["experts"], decision["scores"], strict=True))
    answer({**decision, "reason": explain(decision)}, as_json, f"{decision['decision']}: {explain(decision)}", *scores)


def status(run: options.Run, as_json: options.Json = False) -> None:
    """Show the experts, the tasks with their decisions, and the sizes."""
    s = summary(RunFolder(run))
    c, parameters = s["config"], s["parameters"]
    lines = [
        f"{s['method']} ({c['preset']} preset) on {c['size']}x{c['size']}x{c['channels']} images",
        f"experts: {s['experts']}; labels: {len(s['labels'])}; {s['bytes'] / 1e6:.1f} MB on disk",
        f"parameters: student {parameters['student']:,}, teacher {parameters['teacher']:,}",
        "",
        *_task_table(s["tasks"]),
        *[f"{s['unfinished']} is unfinished; the same learn command resumes it"] * bool(s["unfinished"]),
    ]
    answer(s, as_json, *lines)


def undo(run: options.Run, as_json: options.Json = False) -> None:
    """Drop an unfinished task, or else take back the last one.

    A run keeps one earlier state, so this works once after each task.
    """
    with RunFolder(run).locked() as folder:
        names = folder.undo()
    answer({"undone": names}, as_json, f"took back {', '.join(dict.fromkeys(names))}")


def recover(run: options.Run, as_json: options.Json = False) -> None:
    """Mend a run whose run.json or newest state is damaged, from the states that are whole. Deletes no state."""
    aside = recovery.recover(RunFolder(run))
    tasks = summary(RunFolder(run))["tasks"]
    lines = [f"recovered {run} with these tasks:", *_task_table(tasks), *(f"set aside {name}" for name in aside)]
    answer({"tasks": tasks, "set_aside": aside}, as_json, *lines)
