"""Showing things in a notebook. Nothing here needs IPython unless it is running."""

import html
import io
import math
import sys
import time
from typing import Any

import torch
from torch import Tensor

from fastlife.pictures import grid
from fastlife.training.logs import Callback, Event

MOST_SHOWN = 144


class Pictures(Tensor):
    """Images that a notebook draws. Whatever is computed from them, or saved, is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _repr_png_(self) -> bytes:
        images = self.flatten(0, -4)[:MOST_SHOWN]
        columns = self.shape[1] if self.ndim == 5 else math.ceil(math.sqrt(len(images)))
        buffer = io.BytesIO()
        grid(images, columns).save(buffer, format="png")
        return buffer.getvalue()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def pictures(images: Tensor) -> Tensor:
    return images.as_subclass(Pictures)


class Page(str):
    """HTML. A notebook shows it in a frame, so that its styles stay its own."""

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{html.escape(self)}" style="width: 100%; height: 48rem; border: 0"></iframe>'


def progress() -> list[Callback]:
    """A callback that keeps one line of progress up to date, if this is a notebook."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return []
    from IPython.display import Pretty, display

    line, shown = display(Pretty("reading"), display_id=True), 0.0

    def show(event: Event) -> None:
        nonlocal shown
        if event["event"] == "task":
            line.update(Pretty(f"{event['name']}: learnt {event['images']} images"))
        elif event["event"] in ("step", "read") and time.monotonic() > shown + 0.2:
            done = (
                f"{event['job']}, update {event['step']} of {event['steps']}"
                if "job" in event
                else f"read {event['images']} images"
            )
            line.update(Pretty(f"{event['name']}: {done}"))
            shown = time.monotonic()

    return [show]
