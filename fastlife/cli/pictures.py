"""Commands that write a picture."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, destination
from fastlife.errors import InputError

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
    from fastlife.evaluation import pictures

    with destination(output, ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"):
        getattr(pictures, layout)(*arguments).save(output)
    answer({"file": str(output)}, as_json, f"wrote {output}")


def sample(
    run: options.Run,
    output: options.Output = Path("samples.png"),
    count: options.Count = 64,
    expert: options.Expert = None,
    label: Annotated[str | None, Option(help="Draw this class alone.")] = None,
    teacher: options.Teacher = False,
    common: Annotated[bool, Option("--common", help="For cycle-cvae: what all classes share.")] = False,
    seed: int = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw new images."""
    learner = fastlife.load(run, device=device)
    images = learner.common_content(count, seed) if common else learner.sample(count, expert, label, teacher, seed)
    _write(output, as_json, "grid", images, math.ceil(math.sqrt(count)))


def reconstruct(
    run: options.Run,
    source: options.Source,
    output: options.Output = Path("reconstructions.png"),
    count: options.Count = 24,
    teacher: options.Teacher = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw the first images of SOURCE above their reconstructions."""
    _spare(output, source)
    learner = fastlife.load(run, device=device)
    images = _first(learner, source, count)
    _write(output, as_json, "in_pairs", learner.preprocess(images), learner.reconstruct(images, teacher))


def interpolate(
    run: options.Run,
    source: options.Source,
    other: Annotated[str | None, Argument(help="Where the rows end.  [default: further images of SOURCE]")] = None,
    output: options.Output = Path("interpolation.png"),
    count: Annotated[int, Option("--count", "-n", min=1, max=64, help="How many rows.")] = 6,
    steps: options.Frames = 10,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw paths through the latent space from one image to another."""
    _spare(output, source, other)
    learner = fastlife.load(run, device=device)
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
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Draw the first images of SOURCE above their translations, for a gmm run that learnt --targets."""
    _spare(output, source)
    learner = fastlife.load(run, device=device)
    images = _first(learner, source, count)
    _write(output, as_json, "in_pairs", learner.preprocess(images), learner.translate(images, expert))
