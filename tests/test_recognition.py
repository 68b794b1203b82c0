"""The backbone, its memory of sums, and its head. A small random network stands in for a pretrained one."""

import copy
import csv
import functools
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn

import fastlife
from fastlife import InputError, resuming
from fastlife.data import Images, scenarios
from fastlife.data.images import join
from fastlife.evaluation import evaluate
from fastlife.memories.gaussian import ClassMoments, scatter_of
from fastlife.nn.backbones import NAMED, Backbone
from fastlife.recognition import tally
from fastlife_export import Runtime
from helpers import error, own_backbone, recogniser, tasks, tiny
from test_runs import on_two_processes


@settings(max_examples=30)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 6), st.integers(2, 40))
def test_sums_by_task_are_the_sums_of_all_images(sizes, classes, width):
    random = np.random.default_rng(len(sizes))
    x, y = random.normal(1, 1, (sum(sizes), width)).astype("f"), random.integers(0, classes, sum(sizes)).astype(str)
    cuts = np.cumsum(sizes)[:-1]
    parts = [
        ClassMoments.of(torch.from_numpy(a), b.tolist())
        for a, b in zip(np.split(x, cuts), np.split(y, cuts), strict=True)
    ]
    total = ClassMoments.total(parts)
    means = {label: x[y == label].mean(0) for label in total.labels}
    residuals = x - np.stack([means[label] for label in y])
    np.testing.assert_allclose(total.means, list(means.values()), atol=1e-5)
    np.testing.assert_allclose(scatter_of([total.scatter], width), residuals.T @ residuals, atol=1e-3)
    assert total.freedom == len(x) - len(means)


def ordered(learner, images):
    return learner.probabilities(images)[:, np.argsort(learner.labels)]


def test_the_answers_do_not_depend_on_the_order_or_size_of_the_tasks(monkeypatch):
    images, test = join(tasks()).sample(400), join(tasks("test")).sample(100)
    whole = recogniser(images)
    monkeypatch.setattr(tally, "CHUNK", -1000)
    singles = [replace(images[i : i + 1], name=f"single {i}") for i in range(30)]
    for parts in scenarios.split(images, 1)[::-1], [*singles, images[30:]]:
        learner = recogniser(*parts)
        assert (ordered(learner, test) - ordered(whole, test)).abs().max() < 1e-3
        assert error(learner.score(test), whole.score(test)) < 1e-4


def test_it_is_level_with_scikit_learn_and_a_rare_class_fares_as_well():
    train, test = scenarios.embedded(), scenarios.embedded("test")
    learner = recogniser(*scenarios.split(train))
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(learner.embed(train), train.labels)
    result = evaluate(learner, test)
    assert result["accuracy"] > peer.score(learner.embed(test), test.labels) - 0.02
    others = [label for label in learner.labels if label != "Trouser"]
    rare = recogniser(scenarios.only(train, others), scenarios.only(train, ["Trouser"])[:20])
    assert evaluate(rare, test)["classes"]["Trouser"]["recall"] > result["classes"]["Trouser"]["recall"] - 0.05


@pytest.mark.parametrize("labels", [True, None])
def test_other_kinds_of_image_are_unknown(labels):
    learner, (known, other, _) = recogniser(), tasks("test")
    learner.learn(tasks()[0], labels)
    assert (learner.score(known) > learner.threshold).float().mean() < 0.15
    assert (learner.score(other) > learner.threshold).float().mean() > 0.9
    assert learner.score(np.full((1, 32, 32), 128, np.uint8)) > learner.threshold


def test_an_unlabelled_task_makes_its_images_familiar_and_lends_no_confidence_to_their_labels():
    learner, (known, other, _) = recogniser(tasks()[0]), tasks("test")
    learner.learn(tasks()[1])
    assert (learner.score(other) > learner.threshold).float().mean() < 0.15
    assert learner.probabilities(other).amax(1).median() < 1.2 / len(learner.labels)
    assert learner.probabilities(known).amax(1).median() > 0.9


def test_the_backbone_reads_detail_that_the_thumbnail_lacks():
    stripes = np.tile(np.uint8([0, 255]), (128, 64))
    learner = fastlife.create("gaussian", backbone=own_backbone(), backbone_side=128)
    learner.learn(np.stack([stripes, stripes.T]), ["down", "across"])
    assert learner.predict(np.stack([stripes.T, stripes]) // 8 * 7) == ["across", "down"]


@pytest.mark.parametrize("method", ["dts", "cgkd", "gmm"])
def test_it_gives_the_generative_methods_their_labels(method, tmp_path):
    learner, test = tiny(method, backbone=own_backbone(), backbone_side=32, features="backbone"), tasks("test")[0]
    parts = [task[:300] for task in tasks()[:2]]
    assert [learner.learn(part, True, 2)["decision"] for part in parts] == ["expand", "expand"]
    learner.save(tmp_path)
    learner = fastlife.load(tmp_path, backbone=own_backbone(1))
    assert (learner.probabilities(test) - recogniser(*parts).probabilities(test)).abs().max() < 1e-3
    assert learner.check(test)["expert"] == 0
    assert learner.state.student.classifier is None
    with pytest.raises(InputError, match="backbone=module"):
        fastlife.load(tmp_path)


def test_a_run_keeps_one_copy_of_what_its_states_share(tmp_path):
    learner = recogniser()
    for task in tasks():
        learner.learn(task, True, run=tmp_path)
    assert len(list(tmp_path.glob("part-*"))) == 1 + 3
    next(tmp_path.glob("part-*")).write_bytes(b"")
    with pytest.raises(InputError, match="fails its checksum"):
        fastlife.load(tmp_path, backbone=own_backbone())


def test_reading_resumes_where_it_was_interrupted(tmp_path, monkeypatch):
    def stop(event):
        if event["event"] == "read" and event["images"] > 600:
            raise KeyboardInterrupt

    monkeypatch.setattr(resuming, "CHECKPOINT_SECONDS", 0)
    for second in tasks()[0], tasks()[1]:
        run, counts, embed = tmp_path / second.name, [], Backbone.embed
        with pytest.raises(KeyboardInterrupt):
            recogniser().learn(tasks()[0], True, run=run, callbacks=[stop])
        with monkeypatch.context() as patch:
            patch.setattr(
                Backbone, "embed", lambda self, x, counts=counts, embed=embed: counts.append(len(x)) or embed(self, x)
            )
            (resumed := recogniser()).learn(second, True, run=run)
        assert sum(counts) == (360 if second is tasks()[0] else 1000)
        assert error(resumed.probabilities(second), recogniser(second).probabilities(second)) < 1e-5
        assert not list(run.glob(".reading*"))


@pytest.mark.parametrize(("method", "channels"), [("gaussian", 3), ("dts", 1)])
def test_the_export_holds_the_backbone(method, channels, tmp_path):
    learner = tiny(method, backbone=own_backbone(), backbone_side=50, channels=channels)
    learner.learn(tasks()[0][:300], True, 2)
    learner.learn(tasks()[1][:300], None, 2)
    measured = learner.export(tmp_path / "int8", int8=True)
    assert 0.9 < measured["int8"]["cosine"] < measured["float32"]["cosine"] == pytest.approx(1)
    learner.export(tmp_path)
    runtime, images = Runtime(tmp_path), tasks("test")[0].pixels[:20]
    for name in "probabilities", "embed", "score", *["reconstruct"] * (method == "dts"):
        np.testing.assert_allclose(getattr(runtime, name)(images), getattr(learner, name)(images), rtol=1e-3, atol=1e-4)
    assert np.mean(np.array(Runtime(tmp_path / "int8").predict(images)) == learner.predict(images)) >= 0.9
    assert (tmp_path / "decoder.onnx").exists() == ("latent" in runtime.outputs) == (method == "dts")
    assert runtime.threshold == learner.threshold

    session, x = onnxruntime.InferenceSession(tmp_path / "student.onnx"), torch.rand(3, 3, 70, 101)
    if method == "dts":
        rows = [len(y) for y in runtime._session_without("backbone").run(["latent", "embedding"], {"image": x.numpy()})]
        assert rows == [3, 1]
    assert [own.name for own in session.get_inputs()] == ["image"]
    np.testing.assert_allclose(
        session.run(["embedding"], {"image": x.numpy()})[0], learner.state.backbone.embed(x), atol=1e-4
    )


@pytest.fixture
def offline(monkeypatch):
    """timm answers with untrained networks. Returns the names of those that it would have downloaded."""
    asked, create = [], timm.create_model

    def untrained(model, pretrained, **options):
        asked.extend([model] * pretrained)
        return create(model, **options)

    monkeypatch.setattr(timm, "create_model", untrained)
    return asked


@functools.cache
def noise(side, channels):
    return np.random.default_rng(0).integers(0, 256, (12, side, side, channels), np.uint8)


@pytest.mark.parametrize(
    ("method", "settings", "side", "channels", "taken"),
    [
        ("dts", {}, 28, 1, False),
        ("dts", {}, 28, 3, True),
        ("cgkd", {}, 100, 1, True),
        ("gaussian", {}, 28, 1, True),
        ("gmm", {"preset": "paper", "network": "conv"}, 100, 3, False),
        ("lgaa", {}, 100, 3, False),
    ],
)
def test_what_auto_chooses(offline, method, settings, side, channels, taken):
    learner = tiny(method, backbone="auto", **settings)
    learner.learn(iter([noise(side, channels)]), [0, 1] * 6, 1)
    assert learner.config.backbone == (NAMED["small"] if taken else "none")
    assert learner.tasks[0]["images"] == 12


def test_the_commands(cli, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, pixels in enumerate(noise(40, 3)):
        (folder := tmp_path / "june" / ("café", "tin")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    assert "café" in cli("learn", "run", "june", "--labels", "--method", "GAUSSIAN")
    assert f"backbone: {NAMED['small']}" in cli.said
    assert "nothing new" in cli("learn", "run", "june", "--labels", "--backbone", "auto")
    cli("predict", "run", "june", "--top", 5)
    with open("predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["name", "score", "label", "confidence", "unknown", "label_2", "confidence_2"]
    assert all(float(row["confidence"]) + float(row["confidence_2"]) == pytest.approx(1, abs=1e-3) for row in rows)
    assert cli("eval", "run", "june", "--json")["sources"][0]["classes"]["tin"]["count"] == 6
    assert "café" in cli("status", "run")
    assert cli("report", "run").startswith("wrote")
    assert "only recognises" in cli("sample", "run")
    assert len(offline) == 1
    cli("learn", "unlabelled", "june", "--method", "gaussian")
    assert "june was learnt without labels" in cli.said


def test_weights_that_cannot_be_had_are_an_error(monkeypatch):
    def fail(*arguments, **options):
        raise OSError

    monkeypatch.setattr(timm, "create_model", fail)
    with pytest.raises(InputError, match="--backbone none"):
        tiny(backbone="auto").learn(Images(noise(32, 3)), steps=1)


def test_two_processes_share_the_embedding(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {__file__.rpartition('/')[0]!r})\n"
        "import torch; from helpers import *; torch.distributed.init_process_group('gloo')\n"
        f"recogniser().learn(tasks()[0], True, run={str(tmp_path / 'run')!r})\n"
    )
    result = on_two_processes(script)
    assert result.returncode == 0, result.stderr
    two, test = fastlife.load(tmp_path / "run", backbone=own_backbone()), tasks("test")[0]
    assert error(two.probabilities(test), recogniser(tasks()[0]).probabilities(test)) < 1e-5


def test_a_module_that_gives_no_features_is_refused():
    with pytest.raises(InputError, match="your backbone gives"):
        fastlife.create("gaussian", backbone=nn.Conv2d(3, 4, 3))


def test_the_small_backbone_is_timms_in_pytorch_and_in_onnx_runtime(offline, monkeypatch, tmp_path):
    made, create = [], timm.create_model

    def remembered(*arguments, **options):
        model = create(*arguments, **options).train()
        model(torch.rand(4, 3, 64, 64))  # gives its batch norms statistics to fold
        made.append(copy.deepcopy(model).eval())
        return model

    monkeypatch.setattr(timm, "create_model", remembered)
    learner, images = fastlife.create("gaussian", device="cpu"), noise(256, 3)
    learner.learn(images, [0, 1] * 6)
    x, backbone = torch.from_numpy(images).permute(0, 3, 1, 2) / 255, learner.state.backbone
    means = made[0].forward_features((x - backbone.mean) / backbone.deviation).mean((2, 3))
    expected = nn.functional.normalize((means + 1e-4).sqrt())
    learner.export(tmp_path)
    for found in learner.embed(images), backbone.embed(x), Runtime(tmp_path).embed(images):
        assert error(found, expected) < 1e-4


def test_choosing_takes_nothing_from_a_source_that_can_be_read_only_once():
    learner, batches = tiny(backbone="auto"), np.split(noise(28, 1), 3)
    assert learner.learn(iter(torch.utils.data.DataLoader(batches, None)), steps=1)["images"] == 12
