"""What commands print. Names from users are always plain text, never markup or control codes."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from fastlife.errors import InputError, writing


def printable(value: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], str(value))


def answer(result: dict[str, Any], as_json: bool, *lines: object) -> None:
    print(json.dumps(result) if as_json else "\n".join(map(printable, lines)))


@contextlib.contextmanager
def destination(path: Path, *suffixes: str) -> Iterator[Path]:
    """A file to write, with its folder made. Insisting on the extension keeps a slip from overwriting data or a run."""
    if path.suffix.lower() not in suffixes and not path.is_char_device() and not path.is_fifo():
        raise InputError(f"{path} is not a name for this kind of file; end it with {suffixes[0]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path):
        yield path


@contextlib.contextmanager
def reporting_interruption(run: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"interrupted; {printable(run)} is intact{advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Lines of aligned columns: numbers to the right, text to the left."""
    body = list(rows)
    cells = [list(header), *([f"{v:.3f}" if isinstance(v, float) else printable(v) for v in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if any(isinstance(row[i], int | float) for row in body) else "<" for i in range(len(header))]
    return [
        "  ".join(f"{cell:{s}{w}}" for cell, s, w in zip(row, sides, widths, strict=True)).rstrip() for row in cells
    ]


@contextlib.contextmanager
def progress(shown: bool = True) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A callback that draws a learner's events as bars with the time left. Off a terminal it draws nothing."""
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()
    hidden = not (shown and sys.stderr.isatty())
    with bars.Progress(
        *columns,
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=hidden,
        redirect_stdout=sys.stdout.isatty(),
    ) as live:
        rows: dict[str, Any] = {}

        def show(kind: str, label: str, done: int, total: int | None) -> None:
            if kind in rows and (rows[kind][1] != label or rows[kind][2] > done):
                live.remove_task(rows.pop(kind)[0])
            row = rows[kind][0] if kind in rows else live.add_task(printable(label), total=total, completed=done)
            live.update(row, completed=done, total=total)
            rows[kind] = row, label, done

        def callback(event: dict[str, Any]) -> None:
            if event["event"] == "step":
                show("step", f"{event['name']}: {event['job']}", event["step"], event["steps"])
            elif event["event"] == "chunk":
                show("stream", "the stream", event["position"], event["length"])
            elif event["event"] == "read":
                show("step", f"reading {event['name']}: {event['images']} images", 0, None)
            elif event["event"] == "busy":
                show("step", event["name"], event.get("done", 0), event.get("total"))

        yield callback
