"""The demo: three tasks from the embedded sample, with and without replay, then the exported student."""

import dataclasses
import itertools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, progress, table
from fastlife.errors import InputError
from fastlife.runs import RunFolder

TASKS = {
    "clothes": ["T-shirt", "Trouser", "Pullover", "Dress"],
    "shoes": ["Sandal", "Sneaker", "Ankle boot"],
    "on white": ["Coat", "Shirt", "Bag"],
}
SHOWN = 4  # test images a task in the picture


def demo(
    run: Annotated[Path | None, Argument(help="A new run folder.  [default: fastlife-demo]")] = None,
    steps: Annotated[int, Option(min=1, help="Updates a task.")] = 300,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Learn three tasks offline, show what was kept beside a student without replay, and run the export."""
    names = (Path("fastlife-demo" + f"-{n}" * (n > 1)) for n in itertools.count(1))
    run = run or next(name for name in names if not name.exists())
    if RunFolder(run).exists():
        raise InputError(f"{run} holds a run already; name a new folder")

    import torch
    from matplotlib.figure import Figure

    from fastlife.data import Images, scenarios
    from fastlife.pictures import grid
    from fastlife_export import Runtime

    def tasks(split: str) -> list[Images]:
        images = scenarios.embedded(split)
        parts = [scenarios.only(images, classes) for classes in TASKS.values()]
        parts[-1] = scenarios.inverted(parts[-1])
        return [dataclasses.replace(part, name=name) for name, part in zip(TASKS, parts, strict=True)]

    learners = {
        "with replay": fastlife.create("dts", device=device, backbone="none"),
        "without replay": fastlife.create("finetune", device=device, backbone="none"),
    }
    kept, tests = learners["with replay"], tasks("test")
    kept.save(run)
    with progress() as show:
        for (kind, learner), task in itertools.product(learners.items(), tasks("train")):
            learner.learn(
                task, steps=steps, name=task.name if learner is kept else f"{task.name}, {kind}", callbacks=[show]
            )
            kept.save(run)
        show({"event": "busy", "name": "exporting"})
        difference = kept.export(run / "export")["difference"]

    runtime = Runtime(run / "export")
    ways = {kind: learner.reconstruct for kind, learner in learners.items()}
    ways["in ONNX Runtime"] = lambda images: torch.from_numpy(runtime.reconstruct(images.pixels))  # type: ignore[assignment, misc]
    outputs = {kind: [way(test) for test in tests] for kind, way in ({"test images": kept.preprocess} | ways).items()}
    errors = {
        kind: [
            float((y - x).square().sum((1, 2, 3)).mean())
            for x, y in zip(outputs["test images"], outputs[kind], strict=True)
        ]
        for kind in ways
    }

    figure = Figure(figsize=(11, 3.7), layout="constrained")
    for i, (axes, name) in enumerate(zip(figure.subplots(1, len(TASKS), sharey=True), TASKS, strict=True)):
        picture = grid(torch.cat([images[i][:SHOWN] for images in outputs.values()]), SHOWN)
        axes.imshow(picture)
        axes.set(title=f"task {i + 1}: {name}", xticks=[], frame_on=False)
        axes.set_yticks([(row + 0.5) * picture.height / len(outputs) for row in range(len(outputs))], list(outputs))
        axes.tick_params(length=0)
    figure.savefig(run / "demo.png", dpi=90)

    answer(
        {
            "run": str(run),
            "tasks": list(TASKS),
            "mse": errors,
            "onnx_difference": difference,
            "picture": str(run / "demo.png"),
        },
        as_json,
        "Reconstruction error on test images after the last task (MSE, lower is better):",
        *table(["task", *errors], zip(TASKS, *errors.values(), strict=True)),
        "",
        f"picture: {run / 'demo.png'}",
        f"student: {run / 'export' / 'student.onnx'}, within {difference:.1e} of PyTorch",
        f"next:    fastlife report {run}",
    )
