"""Forgetting, renaming and merging."""

import errno
import functools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fastlife
from fastlife import InputError
from fastlife.data import scenarios
from fastlife.data.images import join
from fastlife.evaluation import evaluate
from fastlife.runs import RunFolder
from fastlife.snapshots import snapshot
from helpers import GROUPS, METHODS, TINY, error, own_backbone, recogniser, same_weights, tasks, taught, tiny
from test_methods import SMALL, after_two_tasks

FIXTURES = Path(__file__).parent / "fixtures"


@functools.cache
def everything():
    return join(tasks("test"))


def by_name(learner):
    return learner.probabilities(everything())[:, np.argsort(learner.labels)]


def twin(learner, folder):
    learner.save(folder)
    return fastlife.load(folder, device="cpu")


def test_with_a_backbone_a_forgotten_task_was_never_there():
    first, second, third = tasks()
    learner, never = recogniser(first, second, third), recogniser(first, third)
    learner.forget(task=second.name)
    assert learner.labels == never.labels
    assert torch.equal(learner.probabilities(everything()), never.probabilities(everything()))
    assert torch.equal(learner.score(everything()), never.score(everything()))


def test_with_a_backbone_a_forgotten_label_all_but_was():
    train, test = scenarios.embedded(), scenarios.embedded("test")
    learner = recogniser(train)
    learner.forget(label="Coat")
    never, test = recogniser(scenarios.only(train, learner.labels)), scenarios.only(test, learner.labels)
    assert np.mean(np.array(learner.predict(test)) == never.predict(test)) > 0.97


def test_a_label_leaves_a_small_tasks_scatter_too():
    task = tasks()[0].sample(40)
    learner = recogniser(task)
    learner.forget(label="Trouser")
    (ours,), (theirs,) = (
        own.state.gaussians.sums.values() for own in (learner, recogniser(scenarios.only(task, ["T-shirt"])))
    )
    assert error(ours.scatter.T @ ours.scatter, theirs.scatter.T @ theirs.scatter) < 1e-5
    assert learner.tasks[0]["images"] == task.labels.count("T-shirt")


def test_tasks_of_one_name_are_told_apart():
    first, second, third = (replace(task, name="inbox") for task in tasks())
    merged = fastlife.merge([recogniser(first, second), recogniser(third)])
    assert [task["name"] for task in merged.tasks] == ["inbox", "inbox (2)", "inbox (3)"]
    merged.forget(task="inbox (2)")
    assert torch.equal(by_name(merged), by_name(recogniser(first, third)))


def test_learning_into_a_run_saves_earlier_changes(tmp_path):
    learner = recogniser(*tasks()[:2])
    learner.learn(tasks()[0], True, run=tmp_path)
    learner.forget(label="Sandal")
    learner.learn(tasks()[0], True, run=tmp_path)
    assert fastlife.load(tmp_path, backbone=own_backbone()).labels == learner.labels


def test_renaming_follows_the_rules_for_labels():
    learner = recogniser(replace(tasks()[0][:40], labels=[1, 2] * 20), tasks()[1][:300].sample(40))
    learner.rename(1, "7")
    learner.rename(2, learner.labels[-1].upper())
    assert learner.labels[0] == 7
    assert 2 not in learner.labels
    assert not any(str(label).isupper() for label in learner.labels)


def test_with_a_backbone_merged_runs_are_one_that_learnt_everything():
    first, second, third = tasks()
    shouting = replace(first[500:], labels=[label.upper() for label in first.labels[500:]])
    north, south = recogniser(first[:500], second), recogniser(third, shouting)
    before = snapshot(south.state).description
    merged = fastlife.merge([north, south])
    assert (by_name(merged) - by_name(recogniser(*tasks()))).abs().max() < 1e-3
    assert snapshot(south.state).description == before


def test_with_a_backbone_joined_labels_are_one_that_always_was():
    train = join(tasks())
    learner = recogniser(train)
    learner.rename("Sandal", "shoe")
    learner.rename("Sneaker", "shoe")
    labels = ["shoe" if label in GROUPS[1] else label for label in train.labels]
    assert (by_name(learner) - by_name(recogniser(replace(train, labels=labels)))).abs().max() < 1e-3


@pytest.mark.parametrize("method", ["gmm", "cycle-cvae", "reservoir"])
def test_a_forgotten_task_is_neither_drawn_nor_reconstructed(method, tmp_path):
    original, (first, second, _) = after_two_tasks(method), tasks("test", channels=1)
    learner = twin(original, tmp_path)
    learner.forget(task=learner.tasks[0]["name"], steps=300)
    learner = twin(learner, tmp_path)
    assert (learner.experts, sorted(learner.labels)) == ([1], GROUPS[1])
    assert evaluate(learner, first)["mse"] > 3 * evaluate(original, first)["mse"]
    assert evaluate(learner, second)["mse"] < 1.5 * evaluate(original, second)["mse"]
    assert learner.check(first)["decision"] == "expand"


def test_a_forgotten_label_leaves_its_expert_and_its_signature(tmp_path):
    judge, test = after_two_tasks("dts"), tasks("test", channels=1)[0]
    learner, trousers = twin(judge, tmp_path), scenarios.only(test, ["Trouser"])
    learner.forget(label="Trouser", steps=200)
    assert "Trouser" not in learner.labels
    for teacher in True, False:
        assert judge.predict(learner.sample(100, expert=0, teacher=teacher, seed=0)).count("Trouser") < 10
    assert learner.score(trousers).median() > 1.5 * judge.score(trousers).median()
    assert evaluate(learner, scenarios.only(test, ["T-shirt"]))["accuracy"] > 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("few_examples")
def test_nothing_of_it_stays_in_the_folder(cli, method, tmp_path):
    run, options = tmp_path / "run", [word for item in TINY.items() for word in ("--set", "{}={}".format(*item))]
    for name, task in zip(("june", "july"), tasks(), strict=False):
        np.savez(tmp_path / name, x=task.pixels[:200], y=task.labels[:200])
        cli("learn", run, tmp_path / f"{name}.npz", "--labels", "--steps", 2, "--method", method, *options)
    (run / "report.html").write_text("june")
    (run / "notes.txt").write_text("mine")
    before = {t.numpy().tobytes() for t in snapshot(fastlife.load(run).state).tensors.values() if t.ndim == 4}
    assert "did you mean" in cli("forget", run, "--task", tmp_path / "jun.npz")
    assert "notes.txt" in cli("forget", run, "--task", tmp_path / "june.npz", "--yes", "--steps", 2)
    held = b"".join(file.read_bytes() for file in run.iterdir())
    assert not [word for word in (b"june", b"Trouser") if word in held]
    assert b"july" in (run / "log.jsonl").read_bytes()
    after = snapshot(fastlife.load(run).state).tensors
    assert not [n for n, t in after.items() if ("student" in n or "echo" in n) and t.numpy().tobytes() in before]
    assert "nothing to undo" in cli("undo", run)
    assert "june.npz" in cli("learn", run, tmp_path / "june.npz", "--labels", "--steps", 2)


def test_forget_asks_first(cli, tmp_path, monkeypatch):
    taught(count=1).save(tmp_path)
    for reply, labels in ("n", 2), ("y", 1):
        monkeypatch.setattr("typer.confirm", lambda *question, reply=reply, **options: reply == "y")
        cli("forget", tmp_path, "--label", "Trouser", "--steps", 1)
        assert len(fastlife.load(tmp_path).labels) == labels


def test_a_label_is_spelt_as_freely_as_in_learn(cli, tmp_path):
    taught(count=1).save(run := tmp_path / "run")
    cli("sample", run, "--label", "trouser ", "-n", 1, "--files", tmp_path / "drawn")
    assert [folder.name for folder in (tmp_path / "drawn").iterdir()] == ["Trouser"]
    assert cli("forget", run, "--label", "TROUSER", "--yes", "--steps", 1).startswith("forgot the label Trouser;")
    assert fastlife.load(run).labels == ["T-shirt"]


def test_what_cannot_be_separated_is_refused_by_name():
    learner, task = tiny(), tasks()[0].sample(600)
    for name, part in ("june", task[:300]), ("july", task[300:]):
        learner.learn(part, True, 1, name=name)
    with pytest.raises(InputError, match="june together with july"):
        learner.forget(task="june")
    learner.forget(task=["june", "july"])
    assert (learner.tasks, learner.labels, learner.experts) == ([], [], [])
    assert learner.learn(task, True, 1)["decision"] == "expand"


def test_a_task_of_other_labels_is_separated_from_a_shared_expert():
    learner = tiny(rule="never", backbone=own_backbone(), backbone_side=32)
    for task in tasks()[:2]:
        learner.learn(task[:300], True, 2)
    learner.forget(task=tasks()[0].name, steps=2)
    assert {cluster.label for cluster in learner.state.table().clusters} == set(learner.labels) == set(GROUPS[1])
    assert error(by_name(learner), by_name(recogniser(tasks()[1][:300]))) < 1e-5
    learner.learn(tasks()[2][:300], True, 2)
    codes = learner.state.memories[0].contents.codes
    assert len(codes.unique(dim=0)) == len(codes)


def test_sites_with_generators_merge(tmp_path):
    sites = [tiny("gmm", **SMALL) for _ in range(2)]
    for site, task in zip(sites, tasks(channels=1), strict=False):
        site.learn(task, True, 300)
    merged = twin(fastlife.merge(sites, steps=600), tmp_path)
    for expert, test in enumerate(tasks("test", channels=1)[:2]):
        found = evaluate(merged, test)
        assert found["mse"] < 1.5 * evaluate(after_two_tasks("gmm"), test)["mse"]
        assert min(found["accuracy"], evaluate(merged, test, teacher=True)["accuracy"]) > 0.7
        assert merged.check(test)["expert"] == expert


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [taught(count=1), taught(count=1, size=64)], "differ in size"),
        (lambda: [taught(count=1), taught(count=2)], "would count twice"),
        (lambda: [taught(count=1), tiny()], "nothing has been learnt"),
        (lambda: [taught(count=1)], "at least two"),
        (lambda: [taught("lgaa", count=1), taught("lgaa", count=1)], "one decoder"),
    ],
)
def test_runs_that_cannot_be_merged(make, message):
    with pytest.raises(InputError, match=message):
        fastlife.merge(make())


@pytest.mark.parametrize("method", ["gmm", "cycle-cvae"])
def test_renaming_and_joining(method, tmp_path):
    learner, test = twin(after_two_tasks(method), tmp_path), tasks("test", channels=1)[1]
    before = learner.predict(test)
    learner.rename("Sandal", "shoe")
    assert learner.predict(test) == ["shoe" if label == "Sandal" else label for label in before]
    learner.rename("Sneaker", "shoe", steps=150)
    learner = twin(learner, tmp_path)
    assert learner.predict(test).count("shoe") > 0.95 * len(test)
    assert evaluate(learner, tasks("test", channels=1)[0])["accuracy"] > 0.8
    assert abs(learner.sample(400, seed=0).mean() - after_two_tasks(method).sample(400, seed=0).mean()) < 0.06


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_earlier_formats_can_be_changed(cli, tmp_path, version, method):
    run = shutil.copytree(FIXTURES / f"format-{version}" / method, tmp_path / "run")
    status = cli("status", run, "--json")
    assert all(row["images"] and row["tasks"] for row in status["classes"])
    assert "top" in cli("rename", run, "T-shirt", "top", "--json")["labels"]
    left = cli("forget", run, "--task", status["tasks"][1]["name"], "--yes", "--steps", 1, "--json")
    assert (left["experts"], sorted(left["labels"])) == (1, ["Trouser", "top"])


def test_a_failure_at_any_write_leaves_the_run_before_or_after(tmp_path, monkeypatch):
    before, after, sync = recogniser(*tasks()), recogniser(*tasks()), os.fsync
    after.forget(label="Bag")
    for allowed in range(12):
        run, left = tmp_path / str(allowed), iter(range(allowed))
        before.save(run)
        learner = fastlife.load(run, backbone=own_backbone())
        learner.forget(label="Bag")

        def failing(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.EIO, "killed")
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                learner.save(run)
            except OSError as failure:
                assert failure.errno == errno.EIO
        with RunFolder(run).locked():
            found = fastlife.load(run, backbone=own_backbone())
        assert same_weights(found, before if "Bag" in found.labels else after)
        assert len(list(run.glob("state-*"))) == 1
    assert "Bag" not in found.labels
