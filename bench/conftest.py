"""Each benchmark races fastlife against stock PyTorch. The table comes last, and --table saves it as JSON."""

import json
import platform
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from fastlife.speed.timing import hardware, race

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="where to write the table")
    parser.addoption("--tests", type=Path, help="a JUnit file whose counts go into the table")


@pytest.fixture
def compare(benchmark):
    def run(case, **more):
        row = race(case) | {"hardware": hardware(case.device), **more}
        benchmark.extra_info.update(row)
        benchmark.pedantic(
            lambda: (case.ours(), case.device.type == "cuda" and torch.cuda.synchronize()),
            rounds=5 if row["ms"] < 1000 else 1,
        )
        ROWS.append(row)
        assert row["ms"] > 0

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    return run


def pytest_terminal_summary(terminalreporter, config):
    for row in ROWS:
        stock = f"{row['stock_ms'][row['fastest_stock']]:.3f} ms ({row['fastest_stock']})"
        terminalreporter.write_line(f"{row['case']}: {row['ms']:.3f} ms against {stock}, {row['ratio']:.2f}x")
    if path := config.getoption("--table"):
        path.parent.mkdir(parents=True, exist_ok=True)
        results = {name: metadata.version(name) for name in ("torch", "triton", "onnxruntime")} | {
            "python": platform.python_version()
        }
        if tests := config.getoption("--tests"):
            counts = ElementTree.parse(tests).getroot()[0].attrib
            results["tests"] = {key: int(counts[key]) for key in ("tests", "failures", "errors", "skipped")}
        rows = json.loads(json.dumps(ROWS), parse_float=lambda text: float(f"{float(text):.4g}"))
        path.write_text(json.dumps(results | {"rows": rows}, indent=1) + "\n")
