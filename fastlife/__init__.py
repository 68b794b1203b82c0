"""fastlife: a fast engine for lifelong generative learning.

PyTorch is imported on first use, so that commands which do not need it start at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastlife.errors import DivergedError, InputError

if TYPE_CHECKING:
    from fastlife import ops
    from fastlife.opening import create, load, merge

__version__ = "0.3.0"
__all__ = ["DivergedError", "InputError", "create", "load", "merge", "ops"]


def __getattr__(name: str) -> Any:
    if name in ("create", "load", "merge"):
        return getattr(importlib.import_module("fastlife.opening"), name)
    if name in ("ops", "data", "evaluation"):
        return importlib.import_module(f"fastlife.{name}")
    raise AttributeError(f"module 'fastlife' has no attribute {name!r}")
