"""Each benchmark races fastlife against stock PyTorch. The table comes last, and --table saves it as JSON."""

import json
from pathlib import Path

import pytest
import torch

from fastlife.speed.timing import hardware, race

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="where to write the table")


@pytest.fixture
def compare(benchmark):
    """A missed target is reported, not failed: timings belong to the machine."""

    def run(case, target=None):
        row = race(case) | {"target": target, "hardware": hardware(case.device)}
        benchmark.extra_info.update(row)
        benchmark.pedantic(lambda: (case.ours(), case.device.type == "cuda" and torch.cuda.synchronize()), rounds=5)
        ROWS.append(row)
        assert row["ms"] > 0

    torch.manual_seed(0)
    return run


def pytest_terminal_summary(terminalreporter, config):
    for row in ROWS:
        verdict = "" if row["target"] is None else f"target {row['target']}x {'met' if row['ratio'] >= row['target'] else 'MISSED'}"
        stock = f"{row['stock_ms'][row['fastest_stock']]:.3f} ms ({row['fastest_stock']})"
        terminalreporter.write_line(f"{row['case']}: {row['ms']:.3f} ms against {stock}, {row['ratio']:.2f}x {verdict}")
    if path := config.getoption("--table"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"torch": torch.__version__, "rows": ROWS}, indent=1) + "\n")
