"""What users expect around learning: honest figures, budgets, data sets of samples, notebooks and source options."""

import copy
import io
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

import fastlife
from fastlife import budget
from fastlife.data import Reader, scenarios
from fastlife.evaluation import evaluate
from fastlife.training import loop
from fastlife_export import Runtime
from helpers import GROUPS, TINY, recogniser, tasks, taught, tiny

pytestmark = pytest.mark.usefixtures("few_examples")

OPTIONS = [word for item in TINY.items() for word in ("--set", "{}={}".format(*item))]


def held_out_accuracy(record):
    return sum(entry["correct"] for entry in record["classes"]) / sum(entry["held_out"] for entry in record["classes"])


def test_the_accuracy_of_learn_is_that_of_new_images():
    train, test = scenarios.embedded(), scenarios.embedded("test")
    learner = recogniser(train)
    assert held_out_accuracy(learner.tasks[0]) == pytest.approx(evaluate(learner, test)["accuracy"], abs=0.04)
    memoriser, random = tiny(classifier_width=16, augment=0.0), np.random.default_rng(0).integers(0, 2, 300)
    assert held_out_accuracy(memoriser.learn(train[:300], random, 400)) < 0.7
    assert np.mean(memoriser.predict(train[:300]) == random) > 0.8


def test_classes_are_counted_marked_and_compared():
    train = scenarios.embedded()
    learner = recogniser(scenarios.only(train, ["Sneaker", "Pullover", "Trouser", "Bag"]))
    record = learner.learn(scenarios.only(train, ["Coat", "Bag"])[:300], True)
    found = {entry["label"]: entry for entry in record["classes"]}
    assert (found["Coat"]["new"], found["Bag"]["new"], found["Coat"]["images"] + found["Bag"]["images"]) == (
        True,
        False,
        300,
    )
    assert found["Coat"]["close_to"][0] == "Pullover"
    assert "Sneaker" not in found["Coat"]["close_to"]


def test_recall_and_precision_are_scikit_learns():
    learner, test = recogniser(scenarios.embedded()[:500]), scenarios.embedded("test")
    result, guesses = evaluate(learner, test), learner.predict(test)
    precision, recall, _, count = precision_recall_fscore_support(test.labels, guesses, average=None)
    found = [[own[key] for own in result["classes"].values()] for key in ("precision", "recall", "count")]
    np.testing.assert_allclose(found, [precision, recall, count])
    worst = result["confusions"][0]
    assert worst["count"] == list(zip(test.labels, guesses, strict=True)).count((worst["label"], worst["predicted"]))


def test_eval_says_why_it_has_no_accuracy(cli, tmp_path):
    taught(count=1).save(tmp_path / "run")
    np.save(tmp_path / "bare.npy", tasks()[0].pixels[:5])
    np.savez(tmp_path / "other.npz", x=tasks()[0].pixels[:2], y=["Hat", "trouser"])
    cli("eval", tmp_path / "run", tmp_path / "bare.npy", tmp_path / "other.npz")
    assert "has no labels" in cli.said
    assert "count as wrong: Hat\n" in cli.said


def test_minutes_become_steps(monkeypatch):
    ticks = iter(range(10**6))  # each reading of this clock takes a second: two jobs cost two seconds a step
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert tiny().learn(tasks()[0], True, minutes=2)["steps"] == pytest.approx((120 - 2 * 25) / 2 + 12, abs=1)


def test_minutes_count_the_time_that_pools_take(monkeypatch):
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: 0))
    record = {"seconds": {"pools": 2.0 * budget.TRIAL_STEPS}}
    assert budget.fit_into(100, tiny().state, tasks()[0], lambda *_: record).steps == 50 + budget.TRIAL_STEPS


@pytest.mark.parametrize(("minutes", "time_to_spare"), [(5, False), (5000, True)])
def test_minutes_hold_when_the_machine_slows_down(monkeypatch, cli, tmp_path, minutes, time_to_spare):
    """A step takes a second in the trial, and half as long again after it."""
    clock, run_step = SimpleNamespace(now=0.0, steps=0, planned=0), loop.Job.__call__

    def timed_step(job, number):
        in_trial = job.steps == budget.TRIAL_STEPS
        clock.now += 1 if in_trial else 1.5
        clock.steps, clock.planned = clock.steps + (not in_trial), job.steps
        return run_step(job, number) if in_trial or number == 0 else {"loss": torch.zeros(())}

    monkeypatch.setattr(loop.Job, "__call__", timed_step)
    for module in budget, loop:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    tiny().save(tmp_path / "run")
    np.save(tmp_path / "task.npy", tasks()[0].pixels)
    cli("learn", tmp_path / "run", tmp_path / "task.npy", "--minutes", minutes)
    if time_to_spare:
        assert clock.steps == clock.planned
    else:
        assert clock.now == pytest.approx(60 * minutes, rel=0.04)
        assert clock.steps == pytest.approx(clock.planned / 1.5, rel=0.04)


def test_samples_as_a_data_set(cli, tmp_path):
    learner = taught(count=1)
    learner.rename("Trouser", "../a/b")
    learner.save(tmp_path / "run")
    cli("sample", tmp_path / "run", "--files", tmp_path / "set", "-n", 7)
    assert sorted(Reader().read(tmp_path / "set", True).labels) == ["%2E.%2Fa%2Fb"] * 3 + ["T-shirt"] * 4
    assert "not empty" in cli("sample", tmp_path / "run", "--files", tmp_path / "set")
    cli("rename", tmp_path / "run", "../a/b", "x" * 300)
    assert "too long" in cli("sample", tmp_path / "run", "--files", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_reconstruct_shows_a_spread(cli, tmp_path):
    taught(count=1).save(tmp_path / "run")
    np.save(tmp_path / "ramp.npy", np.linspace(0, 255, 1500).astype(np.uint8).repeat(64).reshape(-1, 8, 8))
    cli("reconstruct", tmp_path / "run", tmp_path / "ramp.npy", "-n", 4, "-o", tmp_path / "out.png")
    assert np.asarray(Image.open(tmp_path / "out.png"))[30, 30::66, 0] == pytest.approx([0, 85, 170, 255], abs=12)


def test_in_a_notebook(monkeypatch):
    line = Mock()
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(Pretty=str, display=lambda *a, **k: line))
    learner = taught(count=1)
    assert "update 4 of 4" in line.update.call_args_list[0].args[0]
    monkeypatch.undo()
    assert "1 tasks, 300 images, 2 labels" in repr(learner)
    samples, saved = learner.sample(4), io.BytesIO()
    assert Image.open(io.BytesIO(samples._repr_png_())).size == (132, 132)
    torch.save(samples, saved)
    assert {type(x) for x in (samples + 1, copy.deepcopy(samples), torch.load(io.BytesIO(saved.getvalue())))} == {
        torch.Tensor
    }
    assert all(f"&lt;figcaption&gt;{label}" in learner.report()._repr_html_() for label in GROUPS[0])


def test_label_files_depth_and_unreadable_files(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    images = tasks()[0].sample(24)
    for number, pixels in enumerate(images.pixels):
        Image.fromarray(pixels[..., 0].astype(np.uint16) * 16).save(f"scans/{number}.png")
    (tmp_path / "labels.csv").write_text(
        "file;label\n" + "".join(f"{i}.png;{own}\n" for i, own in enumerate(images.labels))
    )
    learn = "learn", "run", "scans", "--label-file", "labels.csv", "--steps", 1, "--set", 'size="32"', *OPTIONS
    assert "--bits" in cli(*learn)
    (tmp_path / "scans" / "broken.png").write_bytes(b"no")
    assert "broken.png" in cli(*learn, "--bits", 12)
    assert cli(*learn, "--bits", 12, "--skip-unreadable", "--json")["labels"] == GROUPS[0]
    assert cli("eval", "run", "scans", "--label-file", "labels.csv", "--skip-unreadable", "--json")["sources"][0][
        "classes"
    ]
    cli("export", "run", "model")
    np.testing.assert_allclose(
        Runtime("model").encode("scans/0.png"), fastlife.load("run").encode(images[:1]), atol=1e-3
    )
