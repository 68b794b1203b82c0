"""The whole GPU path. tests/test_capture.py checks what it can of this without a GPU."""

import os

import pytest
import torch

import fastlife
from fastlife import ops
from fastlife.evaluation import evaluate
from fastlife.nn import NETWORKS
from fastlife.training import distributed, graphs
from helpers import METHODS, error, same_weights, tasks, tiny

pytestmark = pytest.mark.gpu


def taught_on_gpu(method="dts", steps=12, **settings):
    learner = tiny(method, "cuda", **settings)
    for task in (*tasks()[:2], tasks()[0]):
        learner.learn(task, True, steps)
    return learner


FOR_PHOTOS = [("dts", {"expert": "flow"}), ("dts", {"whitened_critic": True, "likelihood": "spectral"})]


@pytest.mark.parametrize(("method", "settings"), [*((name, {}) for name in METHODS), *FOR_PHOTOS])
def test_graphs_give_the_weights_of_single_launches(method, settings, monkeypatch, tmp_path):
    with ops.record_backends() as used:
        captured = taught_on_gpu(method, **settings)
    assert "triton" in used
    monkeypatch.setattr(graphs, "WARM_UP", 10**6)
    assert same_weights(captured, taught_on_gpu(method, **settings))
    captured.save(tmp_path)
    images = tasks("test")[0]
    assert (fastlife.load(tmp_path, device="cpu").reconstruct(images) - captured.reconstruct(images)).abs().max() < 1e-4


def test_bfloat16_gradients_are_near_float32s():
    critic = NETWORKS["conv"].encoder(32, 3, 32, 1).cuda()
    (real, fake), mix, results = torch.rand(2, 64, 3, 32, 32).cuda(), torch.rand(64).cuda(), []
    for backend, half in ("triton", True), ("reference", False):
        with torch.autocast("cuda", torch.bfloat16, half):
            loss = ops.wgan_gp_loss(critic, real, fake**2, mix, backend=backend)
        results.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(critic.parameters()))]))
    assert 1e-5 < error(*results) < 5e-2


def test_learns_without_forgetting():
    errors = {}
    for method in ("dts", "finetune"):
        learner = fastlife.create(method, device="cuda")
        for task in tasks()[:2]:
            learner.learn(task, steps=1000)
        errors[method] = evaluate(learner, tasks("test")[0])["mse"]
    assert errors["dts"] < 40 < errors["finetune"] / 3


def test_nccl_all_reduce_is_captured(monkeypatch):
    alone = taught_on_gpu()
    for name, value in {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 20000 + os.getpid() % 9999,
        "RANK": 0,
        "WORLD_SIZE": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    with distributed.launched(alone.device):
        assert torch.distributed.get_backend() == "nccl"
        assert same_weights(alone, taught_on_gpu())
