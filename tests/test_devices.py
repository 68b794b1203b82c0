"""What each kind of GPU would run and capture, with the device faked on the CPU."""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from fastlife import InputError
from fastlife.nn import NETWORKS, Family, families
from fastlife.ops import backends
from fastlife.replay.sources import Pixels
from fastlife.training import distributed, graphs, loop, trainer
from helpers import METHODS, tasks, taught

pytestmark = pytest.mark.usefixtures("few_examples")

ON_GPU = SimpleNamespace(is_cuda=True, is_cpu=False, device="cuda:0", dtype=torch.float32)
GPUS = {  # compute capability, ROCm's version, whether Triton is installed; why the kernels cannot run
    "H100": ((9, 0), None, True, None),
    "A100": ((8, 0), None, True, None),
    "T4": ((7, 5), None, True, "capability 8.0"),
    "V100": ((7, 0), None, True, "capability 8.0"),
    "RTX 4090 without Triton": ((8, 9), None, False, "not installed"),
    "MI300": ((9, 4), "6.4", True, "NVIDIA"),
}


@pytest.fixture
def fake(monkeypatch):
    """Makes the ops choose as on a GPU, with the C++ kernels standing in for Triton's. Returns the graphs made."""

    def pretend(gpu):
        capability, hip, triton, _ = GPUS[gpu]
        made, choose, kernels = [], backends.choose, backends.kernels
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(backends, "_has_triton", lambda: triton)
        monkeypatch.setattr(backends, "choose", lambda name, x, *rest, **named: choose(name, ON_GPU, *rest, **named))
        monkeypatch.setattr(backends, "kernels", lambda name: kernels("cpp" if name == "triton" else name))
        monkeypatch.setattr(graphs.Captured, "_on_side_stream", lambda self: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(Mock()) or made[-1])
        monkeypatch.setattr(torch.cuda, "graph", capturing)
        monkeypatch.setattr(trainer, "Job", CapturingJob)
        return made

    @contextlib.contextmanager
    def capturing(graph, **options):
        with monkeypatch.context() as patch:
            for name in "tolist", "item":
                patch.setattr(torch.Tensor, name, Mock(side_effect=RuntimeError("waited during a capture")))
            yield

    class CapturingJob(loop.Job):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.captured = graphs.Captured(self.step, self.device, self.capturable)

    return pretend


@pytest.mark.parametrize("gpu", GPUS)
def test_the_choice_of_backend(fake, gpu):
    fake(gpu)
    reason = GPUS[gpu][3]
    assert backends.choose("auto", ON_GPU) == ("reference" if reason else "triton")
    with pytest.raises(InputError, match=reason) if reason else contextlib.nullcontext():
        backends.choose("triton", ON_GPU)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("gpu", GPUS)
def test_steps_are_captured_only_where_the_kernels_run(fake, gpu, method):
    made = fake(gpu)
    assert len(taught(method).tasks) == 2
    assert bool(made) == (GPUS[gpu][3] is None)
    assert all(graph.replay.call_count == 2 and graph.reset.called for graph in made)


@pytest.mark.parametrize("cause", ["a generator that is not plain", "backend", "data on the host", "another rank"])
def test_what_prevents_a_capture(fake, monkeypatch, cause):
    made, settings = fake("H100"), {}
    if cause == "a generator that is not plain":
        smooth = Family(families.mlp_encoder, lambda *shape: families.mlp_decoder(*shape).insert(1, nn.GELU()))
        monkeypatch.setitem(NETWORKS, "smooth", smooth)
        settings = {"network": "smooth"}
    elif cause == "backend":
        settings = {"backend": "reference"}
    elif cause == "data on the host":
        monkeypatch.setattr(Pixels, "on_device", False)
    else:
        monkeypatch.setattr(graphs, "distributed", SimpleNamespace(gather=lambda own: [own, False]))
    assert len(taught(labels=False, **settings).tasks) == 2
    assert not made


@pytest.mark.parametrize("failure", [KeyboardInterrupt, InputError])
def test_a_failure_frees_the_graph_and_then_aborts_the_group(fake, monkeypatch, failure):
    learner, made, group = taught(count=1), fake("H100"), Mock()
    group.is_initialized.return_value = False
    group.group.WORLD.abort.side_effect = lambda: made[0].reset.assert_called_once()
    monkeypatch.setattr(distributed, "dist", group)
    monkeypatch.setattr(distributed, "is_launched", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())

    def fail(event):
        if event["event"] == "step":
            raise failure

    with pytest.raises(failure), distributed.launched(torch.device("cuda", 0)):
        learner.learn(tasks()[1], steps=30, callbacks=[fail])
    assert [call[0] for call in group.mock_calls[-2:]] == ["group.WORLD.abort", "destroy_process_group"]


@pytest.mark.parametrize("variables", [{"WORLD_SIZE": "4"}, {"RANK": "0"}, {"RANK": "0", "WORLD_SIZE": "1"}], ids=str)
def test_a_clusters_stray_variables_leave_a_process_alone(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with distributed.launched(torch.device("cpu")):
        assert not torch.distributed.is_initialized()


def test_a_group_without_an_address_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="MASTER_ADDR is not"), distributed.launched(torch.device("cpu")):
        pass
