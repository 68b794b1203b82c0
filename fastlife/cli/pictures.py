"""Commands that write a picture."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, destination
from fastlife.errors import InputError, writing

if TYPE_CHECKING:
    from fastlife.data import Images
    from fastlife.learner import Learner


def _first(learner: "Learner", source: str, count: int) -> "Images":
    """No more of the source is decoded than is needed."""
    from fastlife.data.images import join

    parts = []
    for batch in learner.reader.batches(source, split="test"):
        parts.append(batch)
        if sum(map(len, parts)) >= count:
            break
    return join(parts)[:count]


def _spread(learner: "Learner", source: str, count: int) -> "Images":
    """Evenly spaced through the whole source, in constant memory."""
    import numpy as np

    from fastlife.data.images import join

    kept: list[Images] = []
    seen, stride = 0, 1
    for batch in learner.reader.batches(source, split="test"):
        kept.append(batch[np.flatnonzero((seen + np.arange(len(batch))) % stride == 0)])
        seen += len(batch)
        while sum(map(len, kept)) > 16 * count:
            kept, stride = [join(kept)[::2]], 2 * stride
    images = join(kept)
    return images[np.linspace(0, len(images) - 1, min(count, len(images))).round().astype(int)]


def _write_files(
    learner: "Learner", folder: Path, count: int, expert: int | None, label: str | None, teacher: bool, seed: int
) -> None:
    """A data set, with the same number of images for each label."""
    from fastlife import sampling
    from fastlife.pictures import folder_name, save_data_set

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty; name a new folder for the files")
    labels: list[Any] = [label] if label is not None else sampling.drawable_labels(learner.state, expert) or [None]
    shares = [count // len(labels) + (number < count % len(labels)) for number in range(len(labels))]
    parts = [
        (own, min(1024, share - done))
        for own, share in zip(labels, shares, strict=True)
        for done in range(0, share, 1024)
    ]
    names = {own: "" if own is None else folder_name(own) for own in labels}
    samples = (
        (names[own], learner.sample(size, expert, own, teacher, seed + i)) for i, (own, size) in enumerate(parts)
    )
    with writing(folder):
        save_data_set(folder, samples)


def _spare(output: Path, *sources: str | None) -> None:
    """Refuses to write over an image of the sources."""
    from fastlife.data.files import image_files

    if not output.exists():
        return
    for source in (Path(name).expanduser() for name in sources if name):
        files = image_files(source) if source.is_dir() else [source]
        if any(file.exists() and file.samefile(output) for file in files):
            raise InputError(f"{output} is an image of the source {source}; name another file with --output")


def _write(output: Path, as_json: bool, layout: str, *arguments: Any) -> None:
    from fastlife import pictures

    with destination(output, ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"):
        getattr(pictures, layout)(*arguments).save(output)
    answer({"file": str(output)}, as_json, f"wrote {output}")


def sample(
    run: options.Run,
    output: options.Output = Path("samples.png"),
    count: Annotated[int, Option("--count", "-n", min=1, max=10**6, help="How many images.")] = 64,
    files: Annotated[Path | None, Option(metavar="FOLDER", help="Write one file an image, in class folders.")] = None,
    expert: options.Expert = None,
    labels: Annotated[list[str] | None, Option("--label", help="Draw this class alone.")] = None,
    teacher: options.Teacher = False,
    common: Annotated[bool, Option("--common", help="For cycle-cvae: what all classes share.")] = False,
    seed: int = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw new images."""
    label = options.one_label(labels)
    learner = fastlife.load(run, device=device)
    if label is not None:
        label = str(learner.labels[learner.state.label_index(label)])
    if files is not None and not common:
        _write_files(learner, files, count, expert, label, teacher, seed)
        answer({"folder": str(files), "count": count}, as_json, f"wrote {count} images to {files}")
        return
    if files is not None or count > 4096:
        raise InputError("one picture holds at most 4096 images, and --files takes any number, but not --common")
    images = learner.common_content(count, seed) if common else learner.sample(count, expert, label, teacher, seed)
    _write(output, as_json, "grid", images, math.ceil(math.sqrt(count)))


def reconstruct(
    run: options.Run,
    source: options.Source,
    output: options.Output = Path("reconstructions.png"),
    count: options.Count = 24,
    teacher: options.Teacher = False,
    skip_unreadable: options.SkipUnreadable = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw a spread of the images of SOURCE above their reconstructions."""
    _spare(output, source)
    learner = fastlife.load(run, device=device, skip_unreadable=skip_unreadable)
    images = _spread(learner, source, count)
    _write(output, as_json, "in_pairs", learner.preprocess(images), learner.reconstruct(images, teacher))


def interpolate(
    run: options.Run,
    source: options.Source,
    other: Annotated[str | None, Argument(help="Where the rows end.  [default: further images of SOURCE]")] = None,
    output: options.Output = Path("interpolation.png"),
    count: Annotated[int, Option("--count", "-n", min=1, max=64, help="How many rows.")] = 6,
    steps: options.Frames = 10,
    skip_unreadable: options.SkipUnreadable = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw paths through the latent space from one image to another."""
    _spare(output, source, other)
    learner = fastlife.load(run, device=device, skip_unreadable=skip_unreadable)
    images = _first(learner, source, count if other else 2 * count)
    if not other and len(images) < 2:
        raise InputError(f"{source} has one image; name a second source")
    ends = (images, _first(learner, other, count)) if other else (images[::2], images[1::2])
    _write(output, as_json, "grid", learner.interpolate(*ends, steps).flatten(0, 1), steps)


def traverse(
    run: options.Run,
    source: Annotated[str | None, Argument(help="Its first image is varied.  [default: a sample]")] = None,
    output: options.Output = Path("traversal.png"),
    dimensions: Annotated[int, Option(min=1, max=64, help="How many rows.")] = 8,
    steps: options.Frames = 9,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw one image with one latent dimension a row moved from -3 to 3."""
    _spare(output, source)
    learner = fastlife.load(run, device=device)
    image = _first(learner, source, 1) if source else learner.sample(1, seed=0)
    _write(output, as_json, "grid", learner.traverse(image, dimensions, steps).flatten(0, 1), steps)


def translate(
    run: options.Run,
    source: options.Source,
    output: options.Output = Path("translations.png"),
    count: options.Count = 24,
    expert: options.Expert = None,
    skip_unreadable: options.SkipUnreadable = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw the first images of SOURCE above their translations, for a gmm run that learnt --targets."""
    _spare(output, source)
    learner = fastlife.load(run, device=device, skip_unreadable=skip_unreadable)
    images = _first(learner, source, count)
    _write(output, as_json, "in_pairs", learner.preprocess(images), learner.translate(images, expert))
