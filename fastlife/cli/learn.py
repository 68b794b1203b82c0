"""The command that learns."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fastlife
from fastlife import config as settings
from fastlife.cli import options, tables
from fastlife.cli.output import answer, progress, reporting_interruption
from fastlife.errors import InputError
from fastlife.runs import RunFolder
from fastlife.runs.outputs import LOG
from fastlife.runs.summary import summary
from fastlife.training.launch import is_first


def _mention_sub_folders(run: Path, sources: Sequence[str]) -> None:
    for folder in map(Path, dict.fromkeys(sources)):  # a stream has a record for each chunk
        if folder.is_dir() and any(entry.is_dir() for entry in folder.iterdir()):
            logging.getLogger("fastlife").info(
                "%s was learnt without labels; if its sub-folders are classes, undo or forget it in %s, "
                "and learn it with --labels",
                folder,
                run,
            )


def learn(
    run: options.Run,
    sources: options.Sources,
    method: Annotated[str | None, Option(help=f"{options.METHODS}  [default: dts]")] = None,
    labels: Annotated[bool, Option("--labels", help="Learn the labels too: sub-folders, or y beside x.")] = False,
    label_file: options.LabelFile = None,
    backbone: Annotated[
        str | None, Option(help="For labels and novelty: auto, none, accurate or a timm model.  [default: auto]")
    ] = None,
    steps: Annotated[int | None, Option(help="Updates a task.  [default: by the number of images]")] = None,
    minutes: Annotated[float | None, Option(help="Fit the training into about this time.")] = None,
    size: Annotated[int | None, Option(help="The generators' image side: 32, 64 or 128.  [default: 32]")] = None,
    channels: Annotated[int | None, Option(help="3 for colour, 1 for grey.  [default: 3]")] = None,
    bits: options.Bits = None,
    skip_unreadable: options.SkipUnreadable = False,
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
    flags: dict[str, Any] = {
        "method": method,
        "backbone": backbone,
        "size": size,
        "channels": channels,
        "bits": bits,
        "seed": seed,
    }
    flags |= {"preset": preset, "steps": steps, "minutes": minutes, "device": device, "backend": backend}
    flags |= {"labels": labels or None, "label_file": label_file, "skip_unreadable": skip_unreadable or None}
    given = (settings.read_toml(config) if config else {}) | dict(map(settings.assignment, set_ or []))
    given |= {name: value for name, value in flags.items() if value is not None}
    for_call = {name: given.pop(name) for name in settings.defaults(settings.Call) if name in given}
    call, folder = settings.Call(**settings.checked(for_call, [settings.Call])), RunFolder(run)
    if targets and len(targets) != len(sources):
        raise InputError(f"there are {len(sources)} sources and {len(targets)} --targets; give one for each source")

    with reporting_interruption(run, ", and the same command resumes"), contextlib.ExitStack() as stack:

        @functools.cache
        def claim() -> None:
            if is_first():
                stack.enter_context(folder.locked(create=True))

        if is_first() and folder.path.exists():  # a new folder is made only once there is something to keep
            claim()
            stack.enter_context(folder.announcing(" + ".join(sources)))
        from fastlife import resuming
        from fastlife.learning import Request
        from fastlife.reading import Reading, shared
        from fastlife.settings import declarations
        from fastlife.training import distributed, logs

        settings.checked(given, [*declarations(), settings.Call])
        given |= {"device": call.device, "backend": call.backend}
        origin = folder.origin()  # a run that has learnt nothing yet takes any settings
        learner = fastlife.load(run, **given) if origin else fastlife.create(**given)
        if is_first() and not origin and learner.config.backbone == "none" and given.get("backbone", "auto") == "auto":
            logging.getLogger("fastlife").info("backbone: none, as this method or preset has a classifier of its own")
        stack.enter_context(distributed.launched(learner.device))
        distributed.require_same(origin, f"do not share {run}; put the run where every process sees it")
        show = stack.enter_context(progress(is_first()))
        reading = Reading(learner.state, call.skip_unreadable, [show])

        def read_and_learn(some: Sequence[tuple[str, str | None]]) -> list[dict[str, Any]]:
            tasks = []
            with distributed.failing_together():
                checkpoint = resuming.reading_checkpoint(folder, checkpoint_seconds, claim)
                for source, paired in some:
                    show({"event": "busy", "name": f"reading {source}"})
                    tasks.append(reading.task(source, call.label_file or call.labels or None, paired, None, checkpoint))
                resuming.require_learnable(learner.state, tasks)
                claim()
                if is_first() and folder.origin() not in {origin, *learner.origins}:
                    raise InputError(f"another process has written to {run} meanwhile; run this again")
            callbacks: list[Any] = [show, logs.JsonLines(folder.path / LOG)] if is_first() else []
            callbacks += [logs.TensorBoard(folder.path / "tensorboard")] if is_first() and tensorboard else []
            share = call.minutes / (1 if resuming.is_one_stream(learner.state) else len(tasks))
            request = Request(call.steps or None, withhold or (), callbacks, minutes=share or None)
            tasks = [shared(task) for task in tasks]
            return resuming.learn_into(
                folder, learner.state, learner.origins, tasks, request, checkpoint_seconds, again
            )

        # Where reading is all the work, each source is saved as soon as it has been read.
        pairs = list(itertools.zip_longest(sources, targets or []))
        groups = [pairs] if learner.state.parts.generative else [[pair] for pair in pairs]
        records = [record for group in groups for record in read_and_learn(group)]
    if is_first():
        if learner.state.backbone and not (call.labels or call.label_file):
            _mention_sub_folders(run, [record["name"] for record in records])
        lines = [*tables.found_classes(records), *tables.task_table(records)]
        answer(summary(folder), as_json, *lines if records else [f"{run} has nothing new to learn"])
