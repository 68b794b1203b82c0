"""When the teacher grows: on tasks, and on streams."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
import torch
from torch import nn

import fastlife
from fastlife import InputError
from fastlife.data import Images, Reader, scenarios
from fastlife.data.images import join
from fastlife.data.tensors import tensors, to_tensor
from fastlife.evaluation import evaluate
from fastlife.features import extractors
from fastlife.features.appearance import appearance
from fastlife.growth.change_points import ShortTermMemory
from fastlife.growth.check import RuleSettings
from fastlife.settings import configure, continued
from fastlife.snapshots import snapshot
from helpers import error, same_weights, tasks, taught, tiny

CPU = torch.device("cpu")


def check_sequence(sets, count, seed):
    learner = tiny(seed=seed, expert="none")
    decisions = [learner.learn(train.sample(count, seed), steps=1)["decision"] for train, _ in sets]
    assert decisions == ["expand"] * len(sets)
    assert [learner.check(fresh.sample(count, seed))["expert"] for _, fresh in sets] == list(range(len(sets)))


@pytest.mark.parametrize("count", [200, 5000])
def test_real_sets_need_no_threshold(data, count):
    files = ["mnist", "cifar10/cifar10-subset.npz", "omniglot/omniglot.npz"]
    sets = [[Reader().read(data / file, True, split) for split in ("train", "test")] for file in files]
    fashion = [scenarios.embedded(split) for split in ("train", "test")]
    digits = [[scenarios.only(part, pair) for part in sets[0]] for pair in ([0, 1], [2, 3])]
    for seed in range(5):
        check_sequence([*sets, fashion, [scenarios.inverted(part) for part in fashion]], count, seed)
        check_sequence(digits, count, seed)


@pytest.mark.parametrize("count", [200, 2000])
def test_sets_that_played_no_part_in_the_design(count):
    def crops(picture, seed):
        corners = np.random.default_rng(seed).integers(0, np.array(picture.shape[:2]) - 48, (count, 2))
        return Reader().read(np.stack([picture[y : y + 48, x : x + 48] for y, x in corners]))

    pictures = [getattr(skimage.data, name)() for name in ("astronaut", "camera", "coins", "text", "chelsea", "coffee")]
    check_sequence([(crops(picture, 0), crops(picture, 1)) for picture in pictures], count, 0)


def test_check_changes_nothing_and_agrees_with_learn():
    learner, twin = taught(), taught()
    decision = learner.check(tasks()[2])
    assert same_weights(learner, twin)
    assert (decision["decision"], decision["expert"], len(decision["scores"])) == ("expand", None, 2)
    assert learner.learn(tasks()[2], steps=1)["scores"] == decision["scores"]


@pytest.mark.parametrize("function", [appearance, extractors.pooled])
def test_features_ignore_dtype_repeated_grey_and_batch_size(function):
    grey = tasks(channels=1)[0].pixels[:9]
    expected = function(to_tensor(grey, CPU))
    for pixels in grey.repeat(3, 3), np.float32(grey) / 255:
        assert error(torch.cat([function(x) for x in tensors(pixels, CPU, 5000)]), expected) < 1e-6


def test_the_users_own_extractor(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Dropout())
    taught(features=module).save(tmp_path)
    assert fastlife.load(tmp_path, device="cpu", features=module).check(tasks("test")[1])["expert"] == 1
    with pytest.raises(InputError, match="features=module"):
        fastlife.load(tmp_path).check(tasks()[0])


@pytest.mark.parametrize(("method", "rule"), [("dts", "kfd"), ("dts", "se"), ("gmm", "elbo")])
def test_the_published_rules_score_known_images_lower(method, rule):
    learner = tiny(method, rule=rule, features="pixels", width=8, student_width=8, check_images=200, kl_weight=1.0)
    learner.learn(tasks()[0], steps=250)
    known, new = (learner.check(test)["scores"][0] for test in tasks("test")[:2])
    assert new > 3 * known


def drawn(task, count, seed=0):
    return task[np.random.default_rng(seed).integers(0, len(task), count)]


def chunks(batches, capacity=2048):
    return list(ShortTermMemory(batches, capacity, lambda images: appearance(to_tensor(images.pixels, CPU)), 0.1))


@pytest.mark.parametrize("length", [100, 700, 1000, 1024, 1090, 3000])
def test_a_change_is_placed_and_noticed_within_ten_batches(length):
    stream = join([drawn(tasks()[0], length), drawn(tasks()[2], 900)])
    found = chunks(stream[i : i + 64] for i in range(0, len(stream), 64))
    *before, change, after = found
    start = sum(len(chunk.images) for chunk in before)
    assert [chunk.last for chunk in found] == [False] * len(before) + [True, True]
    assert abs(len(after.images) - 900) <= 4
    assert start + change.read - length <= 10 * 64
    assert np.array_equal(join(chunk.images for chunk in found).pixels, stream.pixels)
    assert [len(chunk.images) for chunk in chunks([stream])] == [len(chunk.images) for chunk in found]


def test_a_steady_stream_adds_no_expert_and_holds_little():
    learner, sample, read, learnt = tiny("cgkd"), scenarios.embedded(), [0], [0]

    def batches():
        for seed in range(1000):
            read[0] += 64
            assert read[0] - learnt[0] <= learner.config.parts["memory"] + 64
            yield drawn(sample, 64, seed).pixels

    learner.learn(batches(), steps=1, callbacks=[lambda event: learnt.__setitem__(0, event.get("position", learnt[0]))])
    assert [(task["expert"], task["images"]) for task in learner.tasks] == [(0, 64_000)]


def test_a_b_a_b_keeps_both_even_when_the_stream_ends_early():
    learner, (a, b, _) = (
        tiny("cgkd", width=8, student_width=8, channels=1, min_steps=250, epochs=1.0),
        tasks(channels=1),
    )
    learner.learn(join([a[:500], b[:500], a[500:]]))
    learner.learn(iter([b[500:600].pixels]))
    assert [(task["decision"], task["expert"]) for task in learner.tasks] == [
        ("expand", 0),
        ("expand", 1),
        ("reuse", 0),
        ("reuse", 1),
    ]
    assert max(evaluate(learner, test)["mse"] for test in tasks("test", channels=1)[:2]) < 50


def test_an_endless_stream_keeps_its_finished_chunks_when_stopped():
    learner = tiny("cgkd", memory=512)

    def stop(event):
        if event.get("position", 0) > 600:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learner.learn((drawn(tasks()[0], 64, seed).pixels for seed in itertools.count()), steps=1, callbacks=[stop])
    assert learner.tasks[0]["images"] == 768
    assert learner.sample(2).isfinite().all()


@pytest.mark.parametrize("expert", ["gan", "vae"])
def test_merging_loses_no_domain(expert, tmp_path):
    levels = [20, 90, 160, 230]
    random = np.random.default_rng(0)
    sets = [
        Images(np.uint8(level + random.normal(0, 4, (300, 1, 1, 1)) + random.integers(-3, 4, (300, 32, 32, 1))))
        for level in levels
    ]
    learner = tiny("cgkd", max_experts=2, channels=1, expert=expert, clusters=1, width=8)
    for images in sets:
        learner.learn(images, steps=300)
    learner.save(tmp_path)
    learner = fastlife.load(tmp_path, device="cpu")
    assert len(learner.experts) == 2
    assert 3 in learner.experts
    brightness = 255 * learner.sample(800, teacher=True, seed=0).mean((1, 2, 3))
    for level, images in zip(levels, sets, strict=True):
        assert ((brightness - level).abs() < 25).float().mean() > 0.15
        assert learner.check(images)["decision"] == "reuse"
        assert set(learner.predict_expert(images)) <= set(learner.experts)


def test_a_merged_domain_is_named_by_its_heir():
    learner = taught("gmm", labels=False, count=3, steps=200, max_experts=2, channels=1, student_width=8)
    assert learner.tasks[-1]["pruned"]
    for test in tasks("test", channels=1):
        assert learner.predict_expert(test).count(learner.check(test)["expert"]) > 0.9 * len(test)


def test_the_thesis_removes_one_of_the_two_most_alike():
    learner, (a, b, _) = tiny("dts", max_experts=3, pruning="remove", rule="always", width=8, student_width=8), tasks()
    for task in (a, b, a, b):
        record = learner.learn(task, steps=80)
    assert record["pruned"] in ([{"expert": 0, "into": None}], [{"expert": 2, "into": None}])


def test_score_and_check_both_forget_a_removed_domain():
    learner = taught(count=3, max_experts=2, pruning="remove")
    (pruned,) = learner.tasks[-1]["pruned"]
    for expert, test in enumerate(tasks("test")):
        gone = expert == pruned["expert"]
        assert (learner.check(test)["decision"] == "expand") == gone
        assert (learner.score(test).median() > 2) == gone
        assert pruned["expert"] not in learner.predict_expert(test)


def test_a_run_of_one_writers_digits_gets_no_expert(data):
    learner = tiny("cgkd")
    learner.learn(Reader().read(data / "mnist")[-6000:], steps=1)  # the file ends with such runs
    assert len(learner.experts) == 1


@pytest.fixture
def timm_models(monkeypatch):
    """The names that timm is asked for. It answers with untrained networks."""
    timm = pytest.importorskip("timm")
    asked, create = [], timm.create_model

    def untrained(model, **options):
        asked.append(model)
        return create(model, **options | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", untrained)
    return asked


@pytest.mark.parametrize(
    ("name", "width"), [("resnet18@64", 512), ("inception_v3.tv_in1k", 2048), ("vit_tiny_patch16_224@64", 192)]
)
def test_timm_extractors(timm_models, name, width):
    rows = extractors.extract(extractors.extractor(name, CPU), to_tensor(tasks(channels=1)[0].pixels[:2], CPU))
    assert rows.shape == (2, width)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("inception_v3@64", "cannot read images of 64 pixels; its own side is 299"),
        ("vit_tiny_patch16_224@7", "cannot read images of 7 pixels"),
        ("resnet18@0", "must be from 1"),
        ("resnet18@", "must be from 1"),
        ("resnet18.nothing", "check its tag"),
    ],
)
def test_a_timm_name_that_cannot_work(timm_models, name, message):
    with pytest.raises(InputError, match=message):
        extractors.extractor(name, CPU)


def test_a_run_keeps_its_weights_when_timm_changes_its_default(timm_models, monkeypatch, tmp_path):
    from timm.models import _registry

    taught(count=1, features="resnet18@32").save(tmp_path)
    first, defaults = timm_models[0], _registry._model_pretrained_cfgs
    monkeypatch.setitem(defaults, "resnet18", defaults["resnet18.gluon_in1k"])
    assert extractors.pinned("resnet18@32") == "resnet18.gluon_in1k@32"
    fastlife.load(tmp_path, device="cpu").learn(tasks()[1][:40], steps=1)
    assert timm_models == [first, first]
    assert (
        continued(snapshot(fastlife.load(tmp_path).state)[0]["config"], {"features": "resnet18@32"}, "run").parts[
            "features"
        ]
        == f"{first}@32"
    )


@pytest.mark.parametrize(("method", "rule"), [("dts", "kfd"), ("cgkd", "kiam")])
def test_a_published_rule_brings_the_features_of_its_threshold(method, rule):
    alone, paper = configure(rule=rule), configure(method=method, preset="paper")
    assert alone.of(RuleSettings) == replace(paper.of(RuleSettings), check_images=5000)
    assert configure(rule=rule, features="pixels").parts["features"] == "pixels"


@pytest.mark.parametrize("count", [5, 10, 20, 40])
def test_a_few_more_images_of_a_known_kind_get_no_expert(count):
    learner, (known, new, _) = taught(count=1, steps=1), tasks("test")
    assert {learner.check(known.sample(count, seed))["decision"] for seed in range(10)} == {"reuse"}
    assert {learner.check(new.sample(count, seed))["decision"] for seed in range(10)} == {"expand"}
