"""What fastlife has written into a run folder beside its states, and which may show what has been forgotten."""

import json
import shutil
from pathlib import Path

LOG = "log.jsonl"
OUTPUTS = ("report.html", "demo.png", "export/student.onnx", "export/decoder.onnx", "run.json.old", "state-*.old")


def remove_outputs(folder: Path) -> None:
    for pattern in OUTPUTS:
        for file in folder.glob(pattern):
            file.unlink()
    if (folder / "tensorboard").is_dir():
        shutil.rmtree(folder / "tensorboard")


def losses_of(folder: Path, tasks: set[str]) -> bytes:
    """The lines of the log that hold nothing but these tasks' losses."""
    kept = []
    for line in (folder / LOG).read_bytes().splitlines(keepends=True):
        try:
            event = json.loads(line)
        except ValueError:  # a kill cut it short
            continue
        if event["event"] == "step" and event["name"] in tasks:
            kept.append(line)
    return b"".join(kept)
