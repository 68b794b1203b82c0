"""The checkpoint of a source that is being embedded and added up. Any new manifest removes it."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fastlife.runs.folder import READING, RunFolder

if TYPE_CHECKING:
    from torch import Tensor


class Saved(NamedTuple):
    count: int  # type: ignore[assignment]
    digest: str  # of those first images, and of the settings
    description: str
    tensors: "dict[str, Tensor]"


class ReadingCheckpoint:
    def __init__(self, folder: RunFolder, rank: int, world: int, interval: float, claim: Callable[[], None]) -> None:
        """Each rank has its own. `claim` is called before writing, to make and lock a new folder."""
        self.folder, self.name, self.interval, self.claim = folder, f"{READING}{rank}-of-{world}", interval, claim
        self.due = time.monotonic() + interval

    def load(self) -> Saved | None:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.folder.path / self.name, "pt") as file:
                own, keys = file.metadata(), file.keys()
                return Saved(int(own["count"]), own["digest"], own["sums"], {key: file.get_tensor(key) for key in keys})
        except (FileNotFoundError, SafetensorError):
            return None

    def save(self, count: int, digest: str, description: str, tensors: "dict[str, Tensor]") -> None:
        from safetensors.torch import save

        self.claim()
        self.folder.path.mkdir(parents=True, exist_ok=True)
        data = save(tensors, {"count": str(count), "digest": digest, "sums": description})
        self.folder.put(self.name, data, temporary=f"{self.name}.partial")
        self.due = time.monotonic() + self.interval

    def discard(self) -> None:
        (self.folder.path / self.name).unlink(missing_ok=True)
