"""Callbacks that keep a record of training."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

from fastlife.errors import InputError, writing

Event = dict[str, Any]
Callback = Callable[[Event], None]


class JsonLines:
    """Appends events to a file, one JSON object a line. Of the steps it keeps every hundredth, and a job's last."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

    def __call__(self, event: Event) -> None:
        if event["event"] == "read":
            return
        if event["event"] != "step" or event["step"] % 100 == 0 or event["step"] == event["steps"]:
            with writing(self.path), open(self.path, "a", encoding="utf-8") as file:
                file.write(json.dumps({"time": round(time.time(), 2)} | event) + "\n")


class TensorBoard:
    """Writes each loss against the number of updates that it has seen."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise InputError("TensorBoard is not installed; run pip install tensorboard") from error
        self.writer, self.before = SummaryWriter(os.fspath(folder)), 0

    def __call__(self, event: Event) -> None:
        if event["event"] == "step":
            for name, value in event["losses"].items():
                self.writer.add_scalar(f"loss/{name}", value, self.before + event["step"])
            if event["step"] == event["steps"]:
                self.before += event["steps"]
                self.writer.flush()
