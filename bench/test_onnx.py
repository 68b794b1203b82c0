"""The exported student beside torch.onnx.export of the same module, both in ONNX Runtime."""

import time

import numpy as np
import pytest
import torch

import fastlife
from fastlife.data import scenarios
from fastlife.deploy.models import Deployed
from fastlife.speed.timing import Case
from fastlife_export.runtime import session


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder, learner, images = (
        tmp_path_factory.mktemp("onnx"),
        fastlife.create("dts", device="cpu", backbone="none"),
        scenarios.embedded(),
    )
    for task in images, scenarios.inverted(images):
        learner.learn(task, steps=20)
    learner.export(folder / "float32")
    learner.export(folder / "int8", int8=True)
    example, batch = (torch.rand(2, 3, 32, 32),), [{0: torch.export.Dim("batch")}]
    torch.onnx.export(
        Deployed(learner.state).eval(), example, folder / "stock.onnx", input_names=["image"], dynamic_shapes=batch
    )
    files = {"stock": "stock.onnx", "float32": "float32/student.onnx", "int8": "int8/student.onnx"}
    return {name: session(folder / file, threads=torch.get_num_threads()) for name, file in files.items()}


@pytest.mark.parametrize("batch", [1, 64, 256])
@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_student(compare, sessions, kind, batch):
    feed = {"image": np.random.default_rng(0).random((batch, 3, 32, 32), np.float32)}
    ours, stock = (lambda name=name: sessions[name].run(None, feed) for name in (kind, "stock"))
    np.testing.assert_allclose(sessions["float32"].run(None, feed)[1], stock()[1], atol=1e-4)
    ticks = [(ours(), time.perf_counter())[1] for _ in range(200)]
    latency = dict(zip(("p50", "p90", "p99"), np.percentile(1000 * np.diff(ticks), [50, 90, 99]).tolist(), strict=True))
    compare(
        Case(f"ONNX student, {kind}, batch {batch}", torch.device("cpu"), ours, {"torch.onnx.export": stock}),
        latency_ms=latency,
    )
