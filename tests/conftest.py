import json
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
torch.backends.cudnn.allow_tf32 = False

# The tests of a group go to one worker, which then trains their shared learners once.
SHARING_LEARNERS = {
    "test_methods": "two tasks",
    "test_changes": "two tasks",
    "test_cli": "home",
    "test_export": "export",
}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if group := SHARING_LEARNERS.get(item.path.stem):
            item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def few_examples(monkeypatch):
    """Priors, echoes and replay come from few examples, which saves time in tests that do not judge samples."""
    monkeypatch.setattr("fastlife.tasks.priors.PRIOR_IMAGES", 256)
    monkeypatch.setattr("fastlife.tasks.freezing.EXAMPLES", 256)
    monkeypatch.setattr("fastlife.memories.frozen_decoder.LATENTS", 4096)


@pytest.fixture(
    params=[
        pytest.param(("reference", "cpu"), id="reference"),
        pytest.param(("cpp", "cpu"), id="cpp"),
        pytest.param(("triton", "cpu"), id="interpreter", marks=pytest.mark.skipif(GPU, reason="the GPU runs these")),
        pytest.param(("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
    ]
)
def where(request):
    """A backend and its device. The test fails unless that backend, and no other, ran."""
    from fastlife import ops

    if request.param[0] == "triton":
        pytest.importorskip("triton")
    with ops.record_backends() as used:
        yield request.param
    assert used == {request.param[0]}


@pytest.fixture(scope="session")
def data():
    if "FASTLIFE_DATA" not in os.environ:
        pytest.skip("FASTLIFE_DATA does not name a folder of real data")
    return Path(os.environ["FASTLIFE_DATA"])


@pytest.fixture
def cli(monkeypatch, capsys):
    from fastlife.cli import main

    def call(*arguments):
        """What the command printed, parsed if it is JSON; or its error. `call.said` is its standard error."""
        monkeypatch.setattr(sys, "argv", ["fastlife", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed, call.said = capsys.readouterr()
        if stop.value.code:
            return stop.value.code if isinstance(stop.value.code, str) else call.said
        return json.loads(printed) if "--json" in arguments else printed

    return call
