"""Small tasks and rare classes: none of their images comes back, and they neither do harm nor get lost."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlife
from fastlife.data import Images, Reader, scenarios
from fastlife.data.images import join
from fastlife.evaluation import evaluate
from fastlife.features.appearance import appearance
from fastlife.privacy import guard
from fastlife.privacy.patchworks import HANDFUL, faithful, patchworks
from fastlife.snapshots import snapshot
from fastlife_export import Runtime
from helpers import METHODS, TINY, error, tasks, tiny

QUICK = {"width": 8, "student_width": 16, "latent": 32, "batch": 32, "student_batch": 32, "min_steps": 250}


@functools.cache
def photos():
    """400 crops of photographs, in random order."""
    random, crops = np.random.default_rng(0), []
    for picture in (getattr(skimage.data, name)() for name in ("astronaut", "coffee", "chelsea", "rocket")):
        corners = random.integers(0, np.array(picture.shape[:2]) - 128, (100, 2))
        crops += [picture[y : y + 128, x : x + 128] for y, x in corners]
    return Reader().read(np.stack(crops), ["photo"] * 400).sample(400)


def psnr_to_nearest(images, candidates):
    return -20 * torch.cdist(images.flatten(1), candidates.flatten(1)).amin(1).log10()


def attacks(learner, images, label=None):
    x, rounds = learner.preprocess(images), [learner.sample(256, label=label, seed=0)]
    for _ in range(10):
        rounds.append(learner.reconstruct(rounds[-1]))
    width = learner.encode(x).shape[1]
    stored = torch.cat([t for t in snapshot(learner.state)[1].values() if t.ndim == 2 and t.shape[1] == width])
    found = {
        "samples": psnr_to_nearest(x, torch.cat(rounds)),
        "vectors": psnr_to_nearest(x, learner.decode(stored)),
        "reconstruction": -20 * (learner.reconstruct(x) - x).flatten(1).norm(dim=1).log10(),
    }
    if learner.config.expert != "none":
        found["teacher"] = psnr_to_nearest(x, learner.sample(256, label=label, teacher=True, seed=0))
    return found


def paired(make, count):
    """Each attack's gain for each photo, in the run that learnt it over the run that did not."""
    found = []
    for start in 0, count:
        learner = make()
        learner.learn(photos()[start : start + count], True)
        found.append(attacks(learner, photos()[: 2 * count]))
    sign = torch.tensor([1, -1]).repeat_interleave(count)
    return {name: sign * (found[0][name] - found[1][name]) for name in found[0]}


@pytest.mark.parametrize(("method", "count"), [*((method, 12) for method in METHODS), ("dts", 4), ("finetune", 4)])
def test_no_photo_comes_back(method, count):
    for name, gains in paired(lambda: tiny(method, **QUICK), count).items():
        assert gains.median() <= 2, name
        assert gains.max() <= 8, name


def test_the_attacks_do_find_photos_that_are_not_guarded():
    assert all(gains.median() > 2 for gains in paired(lambda: tiny("gmm", **QUICK, private=False), 4).values())


def guarded(images, labels, known=False):
    return guard.guarded(images, torch.tensor(labels), (256, 1024), known, False)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 3), st.booleans())
def test_what_is_shown(sizes, copies, known):
    labels = np.repeat(np.arange(len(sizes)) - 1, sizes).tolist()
    images = join([photos()[: len(labels)]] * copies)
    shown = guarded(images, labels * copies, known)
    held_out = {images.digests[row] for row in shown.held_out}
    for rows, wanted in (shown.for_generators, 256), (shown.for_student, 1024):
        assert len(rows) >= wanted - len(sizes) or (known and not len(rows))
        real = rows[rows < len(images)].tolist()
        assert len({images.digests[row] for row in real} - held_out) == len(real)
        assert all(count >= HANDFUL for count in shown.labels[real].unique(return_counts=True)[1])
        assert all(sizes[label + 1] >= HANDFUL for label in shown.labels[rows].tolist() if label != guard.POOLED)


def test_a_large_even_task_is_shown_as_it_is():
    task = scenarios.embedded()
    shown = guarded(task, [row % 10 for row in range(len(task))])
    assert shown.pixels is task.pixels
    assert sorted([*shown.for_student.tolist(), *shown.held_out]) == list(range(len(task)))


def test_patchworks_have_a_groups_mean_and_about_its_variance():
    real = photos().pixels[:100] // 2 + 64  # away from black and white, where values are cut off
    made = patchworks(real, np.arange(100), 2000, faithful(100))
    assert np.abs(made.mean(0) - real.mean(0)).mean() < 1.5
    assert made.std(0).mean() == pytest.approx(real.std(0).mean(), rel=0.1)


@pytest.mark.parametrize("method", [*METHODS, "reservoir"])
@pytest.mark.usefixtures("few_examples")
def test_a_class_of_one_leaves_no_trace_outside_the_classifier(method):
    found = []
    for single in photos()[398:399], photos()[399:]:
        learner = tiny(method)
        learner.learn(join([photos()[:300], replace(single, labels=["single"])]), True, 8)
        found.append(snapshot(learner.state)[1])
        assert learner.sample(3, label="single").isfinite().all()
    trained = [name for name in found[0] if "decoder" in name or "generator" in name or "encoder" in name]
    assert all(torch.equal(found[0][name], found[1][name]) for name in trained)


def test_a_handful_leave_no_statistic_of_their_own():
    learner, handful = tiny(), photos()[:4]
    learner.learn(handful, steps=1)
    signature = learner.state.memories.domains[0].signature["appearance"]
    thumbnails = appearance(learner.preprocess(handful))[:, :64]
    assert signature.mean[:64].std() < thumbnails.mean(0).std() / 4
    assert torch.linalg.matrix_rank(signature.scatter) > 100
    assert learner.learn(handful, steps=1)["decision"] == "reuse"
    assert torch.equal(learner.state.memories.domains[0].signature["appearance"].mean, signature.mean)


@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_earlier_formats_guard_their_new_tasks(tmp_path, version):
    run = shutil.copytree(Path(__file__).parent / "fixtures" / f"format-{version}" / "dts", tmp_path / "run")
    assert fastlife.load(run, device="cpu").learn(photos()[:24], True, 2)["memorisation"]["held_out"] == 3


def test_learn_records_the_gap_and_says_what_extra_updates_cost(cli, tmp_path):
    np.save(tmp_path / "photos.npy", photos().pixels[:100])
    options = [word for item in (TINY | QUICK).items() for word in ("--set", "{}={}".format(*item))]
    options += ["--set", "likelihood=gaussian"]  # the plain student, which extra updates do make memorise
    usual = cli("learn", tmp_path / "usual", tmp_path / "photos.npy", *options, "--set", "expert=none")
    forced = cli(
        "learn", tmp_path / "forced", tmp_path / "photos.npy", *options, "--set", "expert=none", "--steps", 2500
    )
    gaps = [cli("status", tmp_path / run, "--json")["tasks"][0]["memorisation"] for run in ("usual", "forced")]
    assert abs(gaps[0]["db"]) < 2 < gaps[1]["db"]
    assert "more than the default" not in usual
    assert (
        f"2250 updates more than the default, the student reconstructs the learnt images {gaps[1]['db']:.1f} dB"
        in forced
    )
    assert "memorising" in forced


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sizes", [[2] * 300, [1, 900], [800] + [10] * 20], ids=["pairs", "one", "tens"])
@pytest.mark.usefixtures("few_examples")
def test_every_label_can_be_sampled(tmp_path, method, sizes):
    labels, learner = np.repeat(np.arange(len(sizes)), sizes), tiny(method)
    learner.learn(tasks()[0][: len(labels)], labels, 2)
    learner.learn(tasks()[1][:300], True, 2)
    learner.export(tmp_path)
    runtime = Runtime(tmp_path)
    for label in learner.labels:
        assert len(learner.sample(1, label=label)) == len(runtime.sample(1, label)) == 1


def test_a_rare_class_is_kept():
    train, test = (scenarios.embedded(split, channels=1) for split in ("train", "test"))
    first, rare, later = ["T-shirt", "Sneaker", "Bag"], ["Trouser"], ["Dress", "Sandal"]
    learner = tiny("gmm", width=8, classifier_width=16, channels=1, batch=32, expert_latent=16, solvers=False)
    learner.learn(join([scenarios.only(train, first), scenarios.only(train, rare)[:20]]), True, 300)
    learner.learn(scenarios.only(train, later), True, 300)
    assert evaluate(learner, scenarios.only(test, rare))["accuracy"] > 0.85
    assert evaluate(learner, scenarios.only(test, first + later))["accuracy"] > 0.7


@pytest.mark.parametrize("method", METHODS)
def test_a_few_familiar_images_do_no_harm(tmp_path, method):
    task, test = tasks(channels=1)[0].sample(1000), tasks("test", channels=1)[0]
    learner = tiny(method, student_width=8, channels=1, min_steps=300)
    learner.learn(task[:900], True)
    learner.save(tmp_path)
    before = evaluate(learner, test)
    for count, steps in (40, 20), (40, None), (5, None):
        learner = fastlife.load(tmp_path, device="cpu")
        assert learner.learn(task[900 : 900 + count], True, steps)["decision"] == "reuse"
        after = evaluate(learner, test)
        assert after["mse"] < 1.05 * before["mse"]
        assert after["accuracy"] > before["accuracy"] - 0.03


def test_a_student_of_nearly_white_images_does_not_saturate():
    drawings = Images(255 - tasks(channels=1)[0].pixels // 4)
    learner = tiny("finetune", student_width=32, channels=1)
    learner.learn(drawings, steps=250)
    x = learner.preprocess(drawings)
    assert error(learner.reconstruct(x), x) < error(x.mean(0).expand_as(x), x)
