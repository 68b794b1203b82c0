"""The command that writes a table of predictions."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, destination, progress

if TYPE_CHECKING:
    from fastlife.learner import Learner


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 4)
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if risky and not re.fullmatch(r"[+-]\d+(\.\d+)?", str(value)) else value


def _columns(learner: "Learner", source: str, teacher: bool, top: int) -> Iterator[dict[str, Any]]:
    """For each batch."""
    from fastlife import inference
    from fastlife.state import evaluating

    outputs_of, count = inference.own_outputs(learner.state), 0
    for batch in learner.reading.batches(source, split="test"):
        with evaluating():
            outputs = outputs_of(batch)
        columns: dict[str, Any] = {"name": batch.names or range(count, count + len(batch))}
        count += len(batch)
        if learner.state.parts.generative or teacher:
            columns["expert"] = learner.predict_expert(batch, teacher)
        columns["score"] = outputs["score"].tolist()
        others = {}
        if learner.labels:
            probabilities = outputs["logits"].softmax(1)
            best = probabilities.topk(min(top, len(learner.labels)))
            for rank, (shares, indices) in enumerate(zip(best.values.T, best.indices.T, strict=True), 1):
                others[f"label_{rank}"] = [learner.labels[index] for index in indices.tolist()]
                others[f"confidence_{rank}"] = shares.tolist()
            columns |= {"label": others.pop("label_1"), "confidence": others.pop("confidence_1")}
            if teacher:  # its label, with the probability that the student gives it
                columns["label"] = learner.predict(batch, teacher=True)
                named = zip(columns["label"], probabilities.tolist(), strict=True)
                columns["confidence"] = [row[learner.labels.index(own)] if own != "" else "" for own, row in named]
        yield columns | {"unknown": (outputs["score"] > learner.threshold).tolist()} | others


def predict(
    run: options.Run,
    source: options.Source,
    output: options.Output = Path("predictions.csv"),
    top: Annotated[int, Option(min=1, help="Give this many labels, the likeliest first.")] = 1,
    bits: options.Bits = None,
    skip_unreadable: options.SkipUnreadable = False,
    teacher: options.Teacher = False,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a CSV with each image's name, expert, novelty score, label and confidence, and whether it is unknown."""
    learner = fastlife.load(run, device=device, backend=backend, bits=bits, skip_unreadable=skip_unreadable)
    rows: list[Any] = []
    with destination(output, ".csv", ".txt"), progress() as show:
        for columns in _columns(learner, source, teacher, top):
            rows += ([_cell(value) for value in row] for row in zip(*columns.values(), strict=True))
            show({"event": "read", "name": source, "images": len(rows)})
        # Excel takes a file for UTF-8 only if it starts with a byte order mark, which plain ASCII does not need.
        plain = all(str(cell).isascii() for row in rows for cell in row)
        with output.open(
            "w", encoding="utf-8" if plain else "utf-8-sig", errors="backslashreplace", newline=""
        ) as file:
            csv.writer(file).writerows([list(columns), *rows])
    answer({"file": str(output), "count": len(rows)}, as_json, f"wrote {len(rows)} rows to {output}")
