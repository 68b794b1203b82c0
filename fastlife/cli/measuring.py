"""Commands that measure a run, or turn it into files for others."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, destination, progress, table
from fastlife.cli.tables import results_by_class
from fastlife.errors import unknown


def eval_(
    run: options.Run,
    sources: options.Sources,
    label_file: options.LabelFile = None,
    bits: options.Bits = None,
    skip_unreadable: options.SkipUnreadable = False,
    frechet: Annotated[
        bool, Option("--frechet", help="Also the Fréchet distances of reconstructions and samples.")
    ] = False,
    features: Annotated[str, Option(help=f"For --frechet: {options.FEATURES}")] = "appearance",
    teacher: options.Teacher = False,
    expert: options.Expert = None,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    as_json: options.Json = False,
) -> None:
    """Measure MSE, PSNR, SSIM and, given labels, accuracy, recall and precision.

    A source with splits is read at its test split.
    """
    learner, results = (
        fastlife.load(run, device=device, backend=backend, bits=bits, skip_unreadable=skip_unreadable),
        [],
    )
    with progress() as show:
        for done, source in enumerate(sources):
            show({"event": "busy", "name": "measuring", "done": done, "total": len(sources)})
            results.append(
                fastlife.evaluation.evaluate(
                    learner,
                    source,
                    label_file or True,
                    frechet=features if frechet else None,
                    teacher=teacher,
                    expert=expert,
                )
            )
    flat = [
        r | {f"{key} ({features})": r["frechet"][key] for key in ("reconstructions", "samples") if frechet}
        for r in results
    ]
    columns = [
        key
        for key in dict.fromkeys(key for row in flat for key in row)
        if key not in ("frechet", "classes", "confusions")
    ]
    lines = table(columns, ([row.get(key, "") for key in columns] for row in flat))
    answer({"sources": results}, as_json, *lines, *(line for result in results for line in results_by_class(result)))


def report(
    run: options.Run,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The page to write.  [default: RUN/report.html]")
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write one self-contained HTML page about the run."""
    page = fastlife.load(run, device=device).report(run.resolve().name)
    with destination(output or run / "report.html", ".html", ".htm") as output:
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    answer({"file": str(output)}, as_json, f"wrote {output}")


def export(
    run: options.Run,
    out: Annotated[Path, Argument(help="The folder for student.onnx and decoder.onnx.", show_default=False)],
    int8: Annotated[bool, Option("--int8", help="Quantise. It needs no real image.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write the student as ONNX, once ONNX Runtime has agreed with PyTorch."""
    result = fastlife.load(run, device="cpu").export(out, int8)
    columns = {"MB": "bytes", "ms for 64 images": "ms_for_64", "MSE on replay": "mse", "embedding's cosine": "cosine"}
    columns = {title: key for title, key in columns.items() if key in result["float32"]}
    rows = [
        [kind, *(result[kind][key] / (1e6 if key == "bytes" else 1) for key in columns.values())]
        for kind in ("float32", "int8")
        if kind in result
    ]
    lines = [
        f"wrote {' and '.join(result['files'])} to {out}; float32 is within {result['difference']:.1e} of PyTorch",
        *table(["student", *columns], rows),
    ]
    if "same_labels" in result.get("int8", ()):
        lines.append(f"int8 gives the same label for {result['int8']['same_labels']:.1%} of replayed images")
    answer(result, as_json, *lines)


def distance(
    a: options.Source,
    b: options.Source,
    features: Annotated[str, Option(help=f"backbone, accurate, {options.FEATURES}")] = "appearance",
    bits: options.Bits = None,
    skip_unreadable: options.SkipUnreadable = False,
    size: options.Size = 32,
    channels: options.Channels = 3,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    as_json: options.Json = False,
) -> None:
    """The Fréchet distance between two sources."""
    from fastlife.devices import choose_device
    from fastlife.features import extractors
    from fastlife.nn import backbones
    from fastlife.settings import configure

    configure(size=size, channels=channels)
    where, backbone, sets = choose_device(device), None, []
    if features in (extractors.BACKBONE, *backbones.NAMED):  # it reads each photo at its own resolution
        backbone = backbones.from_timm(backbones.NAMED.get(features, backbones.NAMED["small"]), download=True).to(where)
    extractor = backbone.embed if backbone else extractors.extractor(features, where)
    reader = fastlife.data.Reader(size, channels, bits, skip_unreadable, backbone.side if backbone else None)
    with progress() as show:
        for source in (a, b):
            total: Any = 0
            for batch in reader.batches(source):
                total += extractors.moments(extractor, batch.pixels if batch.views is None else batch.views, where)
                show({"event": "read", "name": source, "images": total.count})
            sets.append(total)
    value = float(fastlife.ops.frechet_distance(sets[0], sets[1], backend))
    answer(
        {"distance": value, "features": features, "counts": [m.count for m in sets]},
        as_json,
        f"{value:.6g} ({features} features)",
    )


def bench(
    only: Annotated[
        list[str] | None, Option(help="check, generate, step, critic, unet, experts, distance, nearest or moments.")
    ] = None,
    experts: Annotated[int, Option(min=1, max=256)] = 8,
    images: Annotated[int, Option(min=4, max=100_000, help="Images in a check, and rows in a distance.")] = 1000,
    dimensions: Annotated[int, Option(min=1, max=8192, help="Features in a distance.")] = 512,
    features: Annotated[str, Option(help=f"For the check: {options.FEATURES}")] = "appearance",
    size: options.Size = 32,
    channels: options.Channels = 3,
    width: Annotated[int, Option(help="Channels of the networks' first layer.")] = 32,
    batch: int = 64,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the expansion check and the other ops at your sizes, beside stock PyTorch."""
    from fastlife.devices import choose_device
    from fastlife.settings import configure
    from fastlife.speed import distance_cases, network_cases, step_cases
    from fastlife.speed.timing import hardware, race

    shape: dict[str, Any] = {"size": size, "channels": channels, "width": width}
    configure(**shape, batch=batch)
    on = choose_device(device)
    builders = {
        "check": lambda: distance_cases.expansion_check(experts, images, on, features=features, **shape),
        "generate": lambda: distance_cases.generated_check(experts, images, on, features=features, **shape),
        "step": lambda: step_cases.training_step(
            experts, on, student_width=width, batch=batch, student_batch=batch, **shape
        ),
        "critic": lambda: network_cases.critic_step(batch=batch, device=on, **shape),
        "unet": lambda: network_cases.unet_step(8 * math.ceil(width / 8), size, batch, on),
        "experts": lambda: network_cases.experts_forward([max(1, batch // experts)] * experts, device=on, **shape),
        "distance": lambda: distance_cases.distance(images, dimensions, on),
        "nearest": lambda: distance_cases.to_many(experts, images, dimensions, on, nearest=True),
        "moments": lambda: distance_cases.moments(images, dimensions, on),
    }
    for name in set(only or []) - set(builders):
        raise unknown("case", name, builders)
    results = []
    with progress() as show:
        for done, name in enumerate(only or builders):
            show({"event": "busy", "name": "timing", "done": done, "total": len(only or builders)})
            results.append(race(builders[name](), 0.5))
    rows: list[list[Any]] = []
    for r in results:
        rows.append([r["case"], r["ms"], r["stock_ms"][r["fastest_stock"]], r["ratio"], r["fastest_stock"]])
        rows += ([f"  of which {part}", ms, None, None, None] for part, ms in r.get("parts_ms", {}).items())
    answer(
        {"hardware": hardware(on), "rows": results},
        as_json,
        hardware(on),
        *table(["work", "ms", "stock ms", "ratio", "fastest stock way"], rows),
    )
