import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from fastlife import InputError
from fastlife.deploy import graph, layers
from fastlife_export import Runtime
from helpers import METHODS, python, tasks, taught, tiny

pytestmark = pytest.mark.usefixtures("few_examples")

PAPER = {"preset": "paper", "features": "pixels", "check_images": 16, "width": 2, "student_width": 2}
CASES = [(method, settings) for method in METHODS for settings in ({}, PAPER)]
CASES += [("dts", {"size": 64, "channels": 1, "labels": False}), ("gmm", {"size": 128}), ("reservoir", {})]


@pytest.mark.parametrize(("method", "settings"), CASES, ids=str)
def test_the_contract(tmp_path, method, settings):
    learner = taught(method, **settings)
    learner.export(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["decoder.onnx", "student.onnx"]
    student, decoder = (onnxruntime.InferenceSession(tmp_path / name) for name in ("student.onnx", "decoder.onnx"))
    names = [output.name for output in student.get_outputs()]
    assert names == ["latent", "reconstruction", "score", *["logits"] * bool(learner.labels)]
    for batch in (1, 3, 64):
        images = torch.rand(batch, learner.config.channels, learner.config.size, learner.config.size)
        outputs, again = (student.run(None, {"image": images.numpy()}) for _ in range(2))
        assert all(map(np.array_equal, outputs, again))
        for found, function in zip(outputs, (learner.encode, learner.reconstruct, learner.score), strict=False):
            np.testing.assert_allclose(found, function(images), atol=1e-4, rtol=1e-5)
        np.testing.assert_allclose(decoder.run(["image"], {"latent": outputs[0]})[0], outputs[1], atol=1e-5)
    model = onnx.load(tmp_path / "student.onnx")
    assert {(node.domain, "Random" in node.op_type) for node in model.graph.node} == {("", False)}
    assert json.loads(student.get_modelmeta().custom_metadata_map["labels"]) == learner.labels
    stored = sum(np.prod(constant.dims) for constant in model.graph.initializer)
    assert stored < sum(p.numel() for p in learner.state.student.parameters()) + 2 * 150**2 + 2000


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    learner, folder = tiny(student_width=32, classifier_width=32, width=8, latent=64), tmp_path_factory.mktemp("export")
    learner.learn(tasks()[0], True, 200)
    learner.export(folder)
    return learner, folder


def test_the_runtime_preprocesses_as_training_does_and_needs_no_torch(exported, tmp_path):
    learner, folder = exported
    files = [tmp_path / name for name in ("a.jpg", "b.png")]
    for file, pixels in zip(files, tasks("test")[0].pixels, strict=False):
        Image.fromarray(pixels).resize((90, 70)).save(file)
    script = (
        "import sys, json; sys.modules.update(torch=None, onnx=None, fastlife=None); "
        "from fastlife_export import Runtime; r = Runtime(sys.argv[1]); r.sample(2); "
        "print(json.dumps([r.encode(sys.argv[2:]).tolist(), r.predict(sys.argv[2:])]))"
    )
    latent, labels = json.loads(python("-c", script, folder, *files).stdout)
    np.testing.assert_allclose(latent, learner.encode(files), atol=1e-4)
    assert labels == learner.predict(files)
    grey = tasks("test")[0].pixels[:300, 2:, :, 0]
    np.testing.assert_allclose(Runtime(folder).score(grey), learner.score(grey), rtol=1e-4)


def test_the_runtime_samples_the_fitted_prior(exported):
    learner, folder = exported
    for label in (None, "Trouser"):
        ours, theirs = learner.sample(2000, label=label, seed=0).numpy(), Runtime(folder).sample(2000, label, seed=0)
        assert max(np.abs(ours.mean(0) - theirs.mean(0)).mean(), np.abs(ours.std(0) - theirs.std(0)).mean()) < 0.01


def test_int8(exported, tmp_path):
    (learner, folder), test = exported, tasks("test")[0]
    learner.export(tmp_path, int8=True)
    for name in ("student.onnx", "decoder.onnx"):
        assert (folder / name).stat().st_size > 3 * (tmp_path / name).stat().st_size
        assert {node.domain for node in onnx.load(tmp_path / name).graph.node} == {""}
    full, small = Runtime(folder), Runtime(tmp_path)
    errors = [np.square(r.reconstruct(test.pixels) - learner.preprocess(test).numpy()).sum() for r in (full, small)]
    assert errors[1] < 1.05 * errors[0]
    assert np.mean(np.array(full.predict(test.pixels)) == small.predict(test.pixels)) >= 0.995
    assert small.sample(3).shape == (3, 3, 32, 32)


def test_int8_with_transposed_convolutions(tmp_path):
    taught("gmm", **PAPER).export(tmp_path, int8=True)
    assert "ConvTranspose" in {node.op_type for node in onnx.load(tmp_path / "student.onnx").graph.node}
    assert np.isfinite(Runtime(tmp_path).reconstruct(tasks()[0].pixels[:3])).all()


def test_a_failed_export_leaves_the_earlier_one(exported, tmp_path, monkeypatch):
    shutil.copytree(exported[1], tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(layers, "_activate", lambda g, x, layer: x)
    with pytest.raises(InputError, match="nothing was written"):
        taught(count=1).export(tmp_path)
    assert {f.name: f.read_bytes() for f in tmp_path.iterdir()} == {
        f.name: f.read_bytes() for f in exported[1].iterdir()
    }


@pytest.mark.parametrize("name", ["student.onnx", "decoder.onnx"])
def test_an_export_replaces_only_an_export(exported, tmp_path, name):
    learner = exported[0]
    for data in b"not a model", graph.Graph().model({}, {}, {"labels": []}).SerializeToString():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InputError, match=f"{name} exists and is not an export"):
            learner.export(tmp_path)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [data]
    (tmp_path / name).unlink()
    learner.export(tmp_path, int8=True)
    learner.export(tmp_path)
    assert (tmp_path / name).read_bytes() == (exported[1] / name).read_bytes()
