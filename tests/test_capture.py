"""What a CUDA graph needs of a step, checked on the CPU."""

import os
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastlife.training.trainer import Trainer
from helpers import METHODS, python, tasks, taught

pytestmark = pytest.mark.usefixtures("few_examples")

# These wait for the device, or copy from the host.
WAITING = ("_local_scalar_dense", "item", "nonzero", "unique", "masked_select", "is_nonzero", "equal", "bincount")


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        leaves = tree_leaves((arguments, options))
        self.calls.append(
            (function.__name__, [(v.shape, v.dtype) if isinstance(v, torch.Tensor) else v for v in leaves])
        )
        return function(*arguments, **options or {})


PAPER = {"preset": "paper", "features": "pixels", "check_images": 16}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, settings) for method in METHODS for settings in ({}, PAPER)),
        ("reservoir", {}),
        ("lts", {"expert": "flow", "flow_steps": 1}),
        ("lts", {"whitened_critic": True, "likelihood": "spectral"}),
    ],
)
def test_steps_are_static_and_never_wait(method, settings, monkeypatch):
    """On the kernels, as on a GPU: on the CPU, auto may hand replay to a loop that asks for its groups."""
    learner = taught(method, count=1, steps=1, backend="cpp", **settings)
    run, checked = Trainer.run, []

    def check(trainer, name, job):
        traces, addresses = [], []
        job(0)  # the warm-up, which lays out the experts' weights
        for _ in range(3):
            with Trace() as trace:
                job.step()
            traces.append(trace.calls)
            addresses.append([t.data_ptr() for t in (*learner.state.modules.parameters(), *job.buffers().values())])
        assert job.capturable
        assert traces[0] == traces[1] == traces[2]
        assert addresses[0] == addresses[1] == addresses[2]
        assert not [name for name, _ in traces[0] if name.split(".")[0].lstrip("_") in [w.lstrip("_") for w in WAITING]]
        masks = [
            leaves
            for name, leaves in traces[0]
            if name.startswith("index") and any(isinstance(v, tuple) and v[1] == torch.bool for v in leaves)
        ]
        assert not masks
        checked.append(name)
        run(trainer, name, job)

    monkeypatch.setattr(Trainer, "run", check)
    learner.learn(tasks()[1], True, 2)
    assert checked


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_at_the_shapes_of_training(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = python(Path(__file__).with_name("compile_kernels.py"), capability, env=environment)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {
        "convolve",
        "weight_gradient",
        "max_pool",
        "group_norm",
        "group_norm_backward",
        "column_sums",
        "gram",
        "adam",
    }
