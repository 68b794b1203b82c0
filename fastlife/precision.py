"""Full float32 for measuring and exporting, whatever shortcuts the user's program has allowed PyTorch."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock = threading.Lock()  # the switches belong to the process, so the last thread to leave puts them back
_inside = 0
_found: list[tuple[Any, str]] = []


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    global _inside, _found
    backends: Any = torch.backends
    switches = backends.cudnn.conv, backends.mkldnn.conv, backends.mkldnn.matmul
    with _lock:
        if not _inside:
            _found = [(s, s.fp32_precision) for s in switches if s.fp32_precision not in ("none", "ieee")]
            for switch, _ in _found:
                switch.fp32_precision = "ieee"
        _inside += 1
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                for switch, value in _found:
                    switch.fp32_precision = value
