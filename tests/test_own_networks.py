"""The user's own modules, in every role."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastlife
from fastlife import InputError, resuming
from fastlife.evaluation import evaluate
from fastlife.snapshots import snapshot
from fastlife.students import STUDENTS, Autoencoder
from fastlife_export import Runtime
from helpers import METHODS, same_weights, tasks, taught, tiny

pytestmark = pytest.mark.usefixtures("few_examples")


class Features(nn.Module):
    """Batch norm, a residual link, attention, dropout, and `view`."""

    def __init__(self, outputs):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.GELU())
        self.block = nn.Conv2d(8, 8, 3, padding=1)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.out = nn.Sequential(nn.Dropout(0.1), nn.Linear(128, outputs))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x).relu()
        tokens = x.view(x.size(0), 8, 16).transpose(1, 2)
        tokens = tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0]
        return self.out(tokens.flatten(1))


class Painter(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.start = nn.Sequential(nn.Linear(inputs, 8 * 64), nn.BatchNorm1d(8 * 64), nn.SiLU(), nn.Dropout(0.05))
        self.block, self.out = nn.Conv2d(8, 8, 3, padding=1), nn.ConvTranspose2d(8, 3, 2, 2, bias=False)

    def forward(self, z):
        x = self.start(z).view(-1, 8, 8, 8)
        return self.out(F.interpolate(x + self.block(x), scale_factor=2)).sigmoid()


def networks():
    return {
        "encoder": Features(16),
        "decoder": Painter(8),
        "classifier": Features(24),
        "critic": Features(12),
        "generator": Painter(20),
    }


@pytest.mark.parametrize("method", METHODS)
def test_they_learn_reload_and_answer_alike_every_time(method, tmp_path):
    given, test = networks(), tasks("test")[0]
    before = {name: tensor.clone() for name, tensor in nn.ModuleDict(given).state_dict().items()}
    learner = taught(method, steps=60, networks=given, batch=32, learning_rate=5e-3)
    assert all(torch.equal(tensor, before[name]) for name, tensor in nn.ModuleDict(given).state_dict().items())
    learner.save(tmp_path)
    reloaded = fastlife.load(tmp_path, device="cpu", networks=networks())
    assert torch.equal(learner.reconstruct(test), reloaded.reconstruct(test))
    assert learner.predict(test)[:1] == reloaded.predict(test[:1])
    assert same_weights(learner, reloaded)
    assert snapshot(learner.state).tensors["weights/student.encoder.layers.0.module.stem.1.running_mean"].any()
    assert evaluate(learner, tasks("test")[1])["mse"] < evaluate(taught(method, steps=1), tasks("test")[1])["mse"] / 2
    for own in learner, reloaded:
        own.learn(tasks()[2][:300], True, 2)
    assert same_weights(learner, reloaded)


def test_each_expert_has_its_own_copies():
    first, second = taught(networks=networks()).state.memories
    assert not set(first.parameters()) & set(second.parameters())
    assert not torch.equal(first.generator.layers[1].module.out.weight, second.generator.layers[1].module.out.weight)


@pytest.mark.parametrize("method", ["dts", "lgaa"])
def test_an_interrupted_task_resumes_to_the_same_weights(method, tmp_path, monkeypatch):
    def learn(run, callbacks=()):
        opened = fastlife.load(run, networks=networks()) if run.exists() else tiny(method, networks=given)
        for task in tasks()[:2]:
            opened.learn(task[:300], True, 30, run=run, callbacks=callbacks)
        return opened

    def stop_in(job):
        def callback(event):
            if event.get("job", "").startswith(job) and event["name"] == tasks()[1].name:
                raise KeyboardInterrupt

        return [callback]

    given, steps = networks(), []
    unbroken = learn(tmp_path / "unbroken")
    monkeypatch.setattr(resuming, "CHECKPOINT_SECONDS", 0)
    for job in ("teacher", "generator"), "classifier":
        with pytest.raises(KeyboardInterrupt):
            learn(tmp_path / "broken", stop_in(job))
    resumed = learn(tmp_path / "broken", [lambda event: steps.append(event.get("job"))])
    assert set(steps) == {None, "classifier"}
    assert same_weights(unbroken, resumed)


@pytest.mark.parametrize(("method", "int8"), [("dts", True), ("cycle-cvae", False)])
def test_they_export(method, int8, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # as PyTorch starts
    learner, test = taught(method, count=1, steps=30, networks=networks()), tasks("test")[0]
    learner.export(tmp_path, int8)
    runtime = Runtime(tmp_path)
    assert np.abs(runtime.reconstruct(test.pixels) - learner.reconstruct(test).numpy()).mean() < (
        0.02 if int8 else 1e-5
    )
    assert runtime.sample(1).shape == (1, 3, 32, 32)


def test_a_sequential_of_plain_layers_runs_on_the_kernels_and_gets_the_fast_writer(tmp_path):
    encoder = nn.Sequential(nn.Conv2d(3, 4, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 16))
    decoder = nn.Sequential(nn.Unflatten(1, (8, 1, 1)), nn.ConvTranspose2d(8, 3, 32), nn.Sigmoid())
    learner = taught(count=1, backend="cpp", networks={"encoder": encoder, "decoder": decoder})
    assert learner.export(tmp_path)["difference"] < 1e-5
    assert b"part" not in (tmp_path / "student.onnx").read_bytes()


def test_a_student_of_the_users_exports_whole(monkeypatch, tmp_path):
    class Bounded(Autoencoder):
        def encode(self, images, sampled=False):
            return super().encode(images, sampled).tanh()

    monkeypatch.setitem(STUDENTS, "bounded", Bounded)
    learner, images = taught(count=1, student="bounded"), torch.rand(5, 3, 32, 32)
    learner.export(tmp_path)
    (latent,) = onnxruntime.InferenceSession(tmp_path / "student.onnx").run(["latent"], {"image": images.numpy()})
    np.testing.assert_allclose(latent, learner.encode(images), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"encodr": nn.Identity()}, "did you mean encoder"),
        ({"encoder": Features}, "give an instance"),
        ({"encoder": Features(10)}, r"gives \['n', 10\], not \['n', 16\]"),
        ({"decoder": Painter(9)}, r"cannot take inputs \['n', 8\]"),
        ({"decoder": nn.Sequential(nn.Linear(8, 3072), nn.Unflatten(1, (3, 32, 32)))}, "end it with a sigmoid"),
        ({"critic": nn.Conv2d(3, 4, 4)}, "nn.Flatten"),
        ({"generator": nn.Linear(5, 5)}, "set size and channels"),
    ],
)
def test_a_module_that_does_not_fit_its_role_is_refused_at_once(given, message):
    with pytest.raises(InputError, match=message):
        tiny(networks=given)


def test_a_run_asks_for_the_modules_that_it_was_made_with(cli, tmp_path):
    taught(count=1, networks={"classifier": Features(24)}).save(tmp_path)
    assert 'networks={"classifier": ...}' in cli("sample", tmp_path)
    with pytest.raises(InputError, match="do not fit"):
        fastlife.load(tmp_path, networks={"classifier": Features(25)})
