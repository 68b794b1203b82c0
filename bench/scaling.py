"""How cost grows: with experts, with tasks, in memory, and for each command. Run with `python -m bench.scaling`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from matplotlib.figure import Figure

import fastlife
from bench.protocols.common import locate, read
from fastlife.speed.distance_cases import expansion_check
from fastlife.speed.step_cases import training_step
from fastlife.speed.steps import add_expert
from fastlife.speed.timing import Case, hardware, race
from fastlife_kernels import _native

ROOT = Path(__file__).parent.parent

# Prints the peak resident size of a process that runs one way, less its size after the imports.
MEMORY = """
import ctypes, re, sys
from fastlife.speed.network_cases import critic_step, unet_step
from fastlife.speed.step_cases import training_step
def status(key): return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before = status("VmRSS")
case = eval(sys.argv[1])
work = case.ours if sys.argv[2] == "ours" else case.stock["channels-last"]
ctypes.CDLL(None).malloc_trim(0)
open("/proc/self/clear_refs", "w").write("5")
for _ in range(5): work()
print(status("VmHWM") - before)
"""


def against_experts() -> dict:
    counts, rows = [1, 4, 16, 32], {}
    for count in counts:
        for kind, case in ("step", training_step(count)), ("check", expansion_check(count)):
            row = race(Case(case.name, case.device, case.ours, dict([list(case.stock.items())[-1]])), 0.4)
            rows.setdefault(kind, []).append([row["ms"], *row["stock_ms"].values()])
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, kind, title in zip(figure.subplots(1, 2), rows, ("D-TS step", "check of 1,000 images"), strict=True):
        axes.plot(counts, rows[kind], "o-", label=["fastlife", "stock PyTorch"])
        axes.set(title=title, xlabel="frozen experts", ylabel="ms", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "experts.png", dpi=90)
    return {"experts": counts} | rows


def peak_megabytes() -> dict:
    def measure(case: str, way: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", MEMORY, case, way]))

    every = [
        *(f"critic_step({shape}, checked=False)" for shape in ("32", "128", "128, kind='ResNet'")),
        "unet_step(checked=False)",
        "training_step(checked=False)",
    ]
    return {case: {way: measure(case, way) for way in ("ours", "stock")} for case in every}


def fifty_tasks() -> dict:
    """Each task gets a new expert. The last one has ten times the images."""
    learner, rows = fastlife.create("dts", device="cpu", backbone="none", rule="always", max_experts=64), {}
    learner.state.config = learner.config.settled(photos=False)
    for task in range(1, 52):
        pixels = np.random.default_rng(task).integers(0, 256, (10_000 if task == 51 else 1000, 32, 32), np.uint8)
        if task not in (2, 50, 51):
            add_expert(learner, learner.reader.read(pixels[:200]))
            continue
        seconds = learner.learn(pixels, steps=40)["seconds"]["teacher and student"]
        resident, teacher = (
            psutil.Process().memory_info().rss,
            sum(p.nbytes for p in learner.state.memories.modules.parameters()),
        )
        rows[task] = {"step_ms": 1000 * seconds / 40, "resident_mb": resident / 2**20, "experts_mb": teacher / 2**20}
    return rows


def stream_check_share() -> float:
    """Of a steady stream's time, with no extra updates at its end, which would lower the share."""
    learner = fastlife.create("cgkd", device="cpu", min_steps=1, max_steps=1)
    seconds = learner.learn(read("mnist", "train")[:9600])["seconds"]
    return seconds["check"] / sum(seconds.values())


def commands() -> dict:
    """Wall-clock seconds, on 378 files of 128x128 and on MNIST."""
    sources, seconds = {"small": str(locate("facades-photo")), "large": str(locate("mnist"))}, {}
    lines = [
        f"{command} {size}"
        for command in (
            "learn --steps 20 --backbone none run",
            "check run",
            "eval run",
            "predict run",
            "distance small",
        )
        for size in sources
    ]
    with tempfile.TemporaryDirectory() as folder:
        for line in [
            *lines,
            "--help",
            "status run",
            "sample run",
            "report run",
            "export run out",
            "export run out --int8",
            "undo run",
        ]:
            words, start = (
                [os.path.abspath(sources[w]) if w in sources else w for w in line.split()],
                time.perf_counter(),
            )
            subprocess.run([sys.executable, "-m", "fastlife", *words], cwd=folder, check=True, capture_output=True)
            seconds[line] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    results = {"hardware": hardware("cpu"), "peak_gflops": max(_native.peak_flops(2) for _ in range(9)) / 1e9}
    for measure in fifty_tasks, stream_check_share, peak_megabytes, commands, against_experts:
        results[measure.__name__] = measure()
        print(measure.__name__, results[measure.__name__], flush=True)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.3g}"))
    (ROOT / "bench" / "results" / "scaling.json").write_text(json.dumps(rounded, indent=1) + "\n")
