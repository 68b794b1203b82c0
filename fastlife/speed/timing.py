"""Timing several ways to do one piece of work, in turn, so that they share the machine's ups and downs."""

import platform
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

Work = Callable[[], Any]


@dataclass
class Case:
    name: str
    device: torch.device
    ours: Work
    stock: Mapping[str, Work]
    parts: Mapping[str, Work] = field(default_factory=dict)  # of `ours`, to time apart


def agree(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    if not (error := float((ours - theirs).detach().norm() / theirs.detach().norm())) <= tolerance:
        raise AssertionError(f"fastlife and stock PyTorch differ by {error:.1e}")


def hardware(device: str | torch.device) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


def _once(work: Work, device: torch.device, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats


def race(case: Case, seconds: float = 1.0) -> dict[str, Any]:
    """Each way runs for about `seconds`, in at least three turns. The ratio is of medians, to the fastest stock way."""
    ways = {"fastlife": case.ours, **case.stock, **case.parts}
    warm = {}
    for name, work in ways.items():
        warm[name] = _once(work, case.device, 1)
        for _ in range(4 if warm[name] < 1 or "compile" in name or case.device.type == "cuda" else 0):
            warm[name] = _once(work, case.device, 1)
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(int(np.clip(seconds / max(warm.values()), 3, 20))):
        for name, work in ways.items():
            times[name].append(1000 * _once(work, case.device, max(1, int(seconds / 20 / warm[name]))))
    low, median, high = ({name: float(np.percentile(t, q)) for name, t in times.items()} for q in (10, 50, 90))
    best = min(case.stock, key=median.__getitem__)
    return {
        "case": case.name,
        "ms": median["fastlife"],
        "ms_p10_p90": [low["fastlife"], high["fastlife"]],
        "stock_ms": {name: median[name] for name in case.stock},
        "fastest_stock": best,
        "ratio": median[best] / median["fastlife"],
    } | ({"parts_ms": {name: median[name] for name in case.parts}} if case.parts else {})
