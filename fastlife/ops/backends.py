"""The choice of backend. A backend is a module with the functions of `reference`."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from fastlife.errors import InputError

_MODULES = {"reference": "fastlife.ops.reference", "cpp": "fastlife_kernels.cpp", "triton": "fastlife_kernels.gpu"}
_Records = contextvars.ContextVar[tuple[set[str], ...]]
_backends: _Records = contextvars.ContextVar("backends", default=())
_fallbacks: _Records = contextvars.ContextVar("fallbacks", default=())


@contextlib.contextmanager
def _recording(records: _Records) -> Iterator[set[str]]:
    found: set[str] = set()
    token = records.set((*records.get(), found))
    try:
        yield found
    finally:
        records.reset(token)


def _note(records: _Records, entry: str) -> None:
    for record in records.get():
        record.add(entry)


def record_backends() -> contextlib.AbstractContextManager[set[str]]:
    """Collects the names of the backends that this thread's ops run on inside the block."""
    return _recording(_backends)


def record_fallbacks() -> contextlib.AbstractContextManager[set[str]]:
    """Collects the reasons why the kernels did not do all the work inside the block."""
    return _recording(_fallbacks)


def note_fallback(reason: str) -> None:
    _note(_fallbacks, reason)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _obstacle(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if name == "cpp" and not x.is_cpu:
        return f"it runs on the CPU, and the tensors are on {x.device}"
    if name == "triton":
        if not _has_triton():
            return "Triton is not installed"
        if not x.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
            return f"it needs a CUDA device, and the tensors are on {x.device}"
        if x.is_cuda and torch.version.hip:
            return "it needs an NVIDIA GPU"
        if x.is_cuda and torch.cuda.get_device_capability(x.device) < (8, 0):
            return "it needs a GPU of compute capability 8.0 or later"
    return None if x.dtype in dtypes else f"it does not take {x.dtype}"


def choose(
    backend: str, x: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.float32,), obstacle: str | None = None
) -> str:
    """The backend that runs on `x`. `obstacle` is the caller's reason why only the reference can."""
    if backend != "auto" and backend not in _MODULES:
        raise InputError(f"unknown backend {backend!r}; use auto, {', '.join(_MODULES)}")
    name = backend if backend != "auto" else "triton" if x.is_cuda else "cpp"
    if name != "reference" and (reason := obstacle or _obstacle(name, x, dtypes)):
        if backend != "auto":
            raise InputError(f"the {backend} backend cannot run: {reason}; use backend auto")
        note_fallback(reason)
        name = "reference"
    _note(_backends, name)
    return name


@functools.cache
def kernels(name: str) -> ModuleType:
    return importlib.import_module(_MODULES[name])
