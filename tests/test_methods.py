import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastlife
from fastlife import DivergedError, InputError, ops
from fastlife.config import number
from fastlife.data import scenarios
from fastlife.evaluation import evaluate
from fastlife.growth.check import Rule
from fastlife.growth.rules import RULES
from fastlife.memories import EXPERTS
from fastlife.memories.gan import GanExpert
from fastlife.nn import NETWORKS, Family, families
from fastlife.nn.growing import grow
from fastlife.replay.batches import split
from fastlife.snapshots import snapshot
from fastlife.training.adam import Adam, Trainable
from helpers import GROUPS, METHODS, TINY, error, same_weights, tasks, taught, tiny

SMALL = {
    "width": 8,
    "student_width": 8,
    "classifier_width": 8,
    "batch": 32,
    "student_batch": 32,
    "channels": 1,
    "latent": 16,
}


@functools.cache
def after_two_tasks(method):
    learner = tiny(method, **SMALL)
    for task, steps in zip(tasks(channels=1), (300, 700), strict=False):
        learner.learn(task, True, steps)
    return learner


@pytest.mark.parametrize("method", [*METHODS, "lts", "reservoir", "joint"])
def test_the_first_task_is_kept_where_fine_tuning_forgets_it(method):
    first, second = tasks("test", channels=1)[:2]
    kept, lost = (evaluate(after_two_tasks(name), first) for name in (method, "finetune"))
    assert kept["mse"] < lost["mse"] / 3
    assert kept["accuracy"] > 0.8
    assert evaluate(after_two_tasks(method), second)["accuracy"] > 0.7


def test_fine_tuning_forgets_the_first_tasks_labels():
    learners = (tiny("finetune", seed=seed, **SMALL) for seed in range(3))  # a lucky seed keeps some
    accuracies = []
    for learner in learners:
        for task in tasks(channels=1)[:2]:
            learner.learn(task, True, 300)
        accuracies.append(evaluate(learner, tasks("test", channels=1)[0])["accuracy"])
    assert np.median(accuracies) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_experts_samples_and_novelty(method):
    learner, tests = after_two_tasks(method), tasks("test", channels=1)
    for expert, test in enumerate(tests[:2]):
        assert np.mean(np.array(learner.predict_expert(test)) == expert) > 0.95
        assert abs(learner.sample(200, expert, seed=0).mean() - learner.preprocess(test).mean()) < 0.1
    assert learner.predict(learner.sample(50, label="Trouser", seed=0)).count("Trouser") > 35
    assert learner.score(tests[0]).median() < 1.2 < 2 < learner.score(tests[2]).median()


def test_the_mixture_chooses_each_images_component():
    learner = after_two_tasks("gmm")
    for expert, test in enumerate(tasks("test", channels=1)[:2]):
        assert set(learner.predict_expert(test, teacher=True)) == {expert}
        assert error(learner.reconstruct(test, teacher=True), learner.reconstruct(test, expert=expert)) < 1e-5
        assert evaluate(learner, test, teacher=True)["accuracy"] > 0.8
        assert set(learner.predict(tasks("test", channels=1)[2], expert=expert)) <= set(GROUPS[expert])


def test_withheld_classes_are_not_replayed_and_the_common_content_has_no_class(monkeypatch):
    learner, (first, second, _) = tiny("cycle-cvae", **SMALL), tasks(channels=1)
    learner.learn(first, True, 2)
    seen, fit = set(), learner.state.student.elbo
    monkeypatch.setattr(learner.state.student, "elbo", lambda *given: seen.update(given[2].tolist()) or fit(*given))
    learner.learn(second, True, 3, withhold=["Trouser"])
    assert {learner.labels[index] for index in seen} == {"T-shirt", "Sandal", "Sneaker"}
    assert learner.state.student.decoder.layers[0].in_features == 16 + 4
    z = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    assert error(learner.common_content(3), learner.decode(torch.cat([z, torch.zeros(3, 4)], 1))) < 1e-6


@pytest.mark.parametrize(("floor", "weight"), [(0.0, 2), (0.5, 1)])
@pytest.mark.usefixtures("few_examples")
def test_two_old_tasks_weigh_twice_the_new_one_unless_its_share_has_a_floor(monkeypatch, floor, weight):
    learner = taught("cycle-cvae", steps=1, min_new_share=floor, cycle_weight=0.0, distil=0.0)
    gradients, fit = [], learner.state.student.elbo

    def watched(*given):
        result = fit(*given)
        result.loss.register_hook(gradients.append)
        return result

    monkeypatch.setattr(learner.state.student, "elbo", watched)
    learner.learn(tasks()[2], True, 1)
    real, recalled = max(gradients, key=len).chunk(2)
    assert float(recalled.sum() / real.sum()) == pytest.approx(weight)


def test_lgaa_learns_from_few_labels():
    task = tasks(channels=1)[0]
    learner = tiny("lgaa", **SMALL)
    learner.learn(task, [label if i < 30 else None for i, label in enumerate(task.labels)], 120)
    assert evaluate(learner, tasks("test", channels=1)[0])["accuracy"] > 0.85
    assert [round(mode.weight, 6) > 0 for mode in learner.state.table().clusters] == [False, True, True]


@pytest.mark.parametrize("method", ["dts", "lgaa"])
def test_disentangling_holds_the_divergence_near_its_capacity(method):
    from fastlife.training.vae import Posterior

    learner, task = tiny(method, **SMALL, disentangle=True), tasks(channels=1)[0]
    learner.learn(task, steps=200)
    divergence = Posterior.of(learner.state.student.encoder(learner.preprocess(task))).divergence(
        learner.state.student.centres[0]
    )
    assert 18 < divergence.mean() < 28
    assert learner.traverse(task[:1], 3, 5).shape == (3, 5, 1, 32, 32)


def test_translation_keeps_the_first_tasks_outputs():
    learner, (first, second, _) = tiny("gmm", **SMALL), tasks(channels=1)
    learner.learn(first, targets=scenarios.inverted(first), steps=150)
    before = learner.translate(first[:50])
    learner.learn(second, targets=scenarios.mirrored(second), steps=2)
    assert torch.equal(before, learner.translate(first[:50]))
    target = 1 - learner.preprocess(first[:50])
    assert (before - target).square().mean() < (target - target.mean(0)).square().mean() / 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.usefixtures("few_examples")
def test_one_seed_fixes_everything_and_a_saved_run_goes_on_alike(method, preset, tmp_path):
    settings = {"preset": preset, "features": "pixels", "check_images": 32, "width": 2, "student_width": 2}
    state = torch.get_rng_state()
    unbroken = taught(method, count=3, steps=2, **settings)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    taught(method, count=2, steps=2, **settings).save(tmp_path)
    resumed = fastlife.load(tmp_path, device="cpu")
    resumed.learn(tasks()[2][:300], True, 2)
    assert same_weights(unbroken, resumed)


@pytest.mark.usefixtures("few_examples")
def test_another_seed_gives_other_weights():
    assert not same_weights(taught(count=1, seed=1), taught(count=1, seed=2))


@pytest.mark.usefixtures("few_examples")
def test_training_on_the_kernels_follows_the_reference():
    weights = []
    for backend in ("cpp", "reference"):
        with ops.record_backends() as used:
            learner = taught(backend=backend, steps=5, width=8, student_width=8)
        assert used >= {backend}
        weights.append(torch.cat([p.flatten() for p in learner.state.modules.parameters()]))
    assert error(*weights) < 2e-3


@pytest.mark.parametrize(("size", "channels"), [(32, 1), (64, 3), (128, 1)])
@pytest.mark.usefixtures("few_examples")
def test_sizes(size, channels):
    learner, images = taught(size=size, channels=channels, steps=2, count=1), tasks("test")[0].pixels[:5]
    z = learner.encode(images)
    assert (z.shape, z.dtype) == ((5, TINY["latent"]), torch.float32)
    assert learner.decode(z).shape == learner.sample(5).shape == (5, channels, size, size)
    assert error(learner.decode(z), learner.reconstruct(images)) < 1e-6
    assert (
        error(
            learner.interpolate(images[:2], images[2:4], 3)[:, ::2].transpose(0, 1).flatten(0, 1), learner.decode(z[:4])
        )
        < 1e-6
    )


def test_labels_grow_and_come_back_as_written(tmp_path):
    learner, images = tiny(), tasks()[0][:40]
    learner.learn(images, ["b", "007", 7, "=x", -2] * 8, 2)
    learner.learn(tasks()[1][:40], steps=2)
    learner.learn(images, np.array(["7", "new", "猫", "z"] * 10), 2)
    learner.save(tmp_path)
    assert fastlife.load(tmp_path).labels == [-2, 7, "007", "=x", "b", "new", "z", "猫"]
    assert set(learner.predict(images)) <= set(learner.labels)


def test_adam_is_torchs_and_its_state_survives_growth(where):
    backend, device = where
    owner, theirs, x = Trainable(backend), nn.Linear(5, 2).to(device), torch.randn(9, 5, device=device)
    ours = owner.layer = copy.deepcopy(theirs)
    adam, stock = Adam(owner, "adam", [ours], 0.1, (0.5, 0.9)), torch.optim.Adam(theirs.parameters(), 0.1, (0.5, 0.9))
    adam.start()
    history = []
    for rates in adam.schedule(torch.ones(4), 1 / torch.arange(1, 5)):
        adam.rates.copy_(rates)
        adam.minimise(ours(x).square().sum())
        stock.zero_grad()
        theirs(x).square().sum().backward()
        stock.step()
        history.append(theirs.weight.detach().clone())
    assert error(ours.weight, theirs.weight) < 1e-5
    adam.finish(4)
    assert error(ours.weight, torch.stack(history).mean(0)) < 1e-5
    grow(ours, inputs=6, outputs=3)
    grown = Adam(owner, "adam", [ours], 0.1, (0.5, 0.9))
    grown.start()
    grown.finish(0)
    moments = owner.optimiser_states["adam"]["layer.weight"]
    assert error(moments[1, :2, :5], stock.state[theirs.weight]["exp_avg_sq"]) < 1e-5
    assert not moments[:, 2:].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("few_examples")
def test_four_identical_images_in_batches_of_four(method):
    learner = tiny(method, batch=4, student_batch=4)
    for value in (0, 255, 0):
        learner.learn(np.full((4, 9, 9), value, np.uint8), [1] * 4, 20)
    assert len(learner.experts) == 2
    assert all(tensor.isfinite().all() for tensor in snapshot(learner.state)[1].values())


def test_a_failed_task_leaves_the_learner_as_it_was():
    learner, twin = taught(count=1), taught(count=1)

    def interrupt(event):
        if event["event"] == "step":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learner.learn(tasks()[1], True, 30, callbacks=[interrupt])
    learner.state.student.learning_rate = 1e6
    with pytest.raises(DivergedError, match="earlier state is kept"):
        learner.learn(tasks()[1], True, 60)
    assert same_weights(learner, twin)
    assert (learner.labels, len(learner.tasks)) == (twin.labels, 1)


def test_replay_follows_the_number_of_tasks_that_an_expert_holds():
    learner, (first, second, _) = tiny(), tasks()
    for task in (first[:300], second[:300], first[300:600], first[600:]):
        learner.learn(task, steps=1)
    replay = learner.state.replay()
    rows = replay.of(replay.table.weights())(4000).rows
    assert (replay.table.expert[rows] == 0).float().mean() == pytest.approx(0.75, abs=0.03)


def test_users_add_a_rule_an_expert_and_a_network(monkeypatch, tmp_path):
    @dataclass(frozen=True)
    class MySettings(GanExpert.Settings):
        flavour: int = number(1, 1, 3)

    class Bright(Rule):
        def scores(self, check):
            return dict.fromkeys(check.domains, check.pixels.mean() / 255)

    monkeypatch.setitem(RULES, "bright", Bright)
    monkeypatch.setitem(EXPERTS, "mine", type("Mine", (GanExpert,), {"Settings": MySettings}))
    smooth = Family(lambda *shape: families.mlp_encoder(*shape).insert(2, nn.GELU()), families.mlp_decoder)
    monkeypatch.setitem(NETWORKS, "smooth", smooth)
    taught(count=3, rule="bright", threshold=0.5, expert="mine", network="smooth", flavour=2).save(tmp_path)
    assert fastlife.load(tmp_path).config.of(MySettings).flavour == 2
    assert [task["decision"] for task in fastlife.load(tmp_path).tasks] == ["expand", "expand", "reuse"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastlife.create("dtss"), "did you mean dts"),
        (lambda: fastlife.create(sise=32), "did you mean size"),
        (lambda: fastlife.create(size=28), "one of 32, 64, 128"),
        (lambda: fastlife.create(batch="many"), "of type int"),
        (lambda: fastlife.create(threshold=float("nan")), "must be from"),
        (lambda: fastlife.create(rule="fid"), "unknown rule"),
        (lambda: fastlife.create(device="cuda:99"), "no GPU"),
        (lambda: fastlife.create("joint", preset="paper"), "no paper preset"),
        (lambda: tiny().encode(tasks()[0]), "nothing has been learnt"),
        (lambda: tiny().learn(tasks()[0][:3]), "at least 4"),
        (lambda: tiny().learn(tasks()[0], steps=0), "steps must be"),
        (lambda: tiny().learn(tasks()[0], targets=tasks()[0]), "use method gmm"),
        (lambda: tiny("cycle-cvae").learn(tasks()[0]), "needs a label"),
        (lambda: taught(count=1).decode(torch.zeros(2, 3)), r"give \[n, 8\]"),
        (lambda: taught(count=1).sample(1, expert=4), "no expert 4"),
        (lambda: taught(count=1).sample(1, label="Bag"), "has not been learnt"),
        (lambda: taught(count=1).reconstruct(tasks()[0], teacher=True), "only VAE experts"),
        (lambda: taught(count=1).translate(tasks()[0]), "no translation"),
    ],
)
def test_errors_name_the_cure(call, message):
    with pytest.raises(InputError, match=message):
        call()


@given(st.integers(0, 4096), st.floats(0, 1))
def test_a_batch_splits_into_two_counts(count, share):
    new, old = split(count, share)
    assert min(new, old) >= 0
    assert new + old == count
    assert abs(new - share * count) <= 8


@pytest.mark.parametrize("method", METHODS)
def test_the_new_task_may_take_the_whole_batch(method):
    assert taught(method, min_new_share=1.0).sample(2).isfinite().all()


def test_learners_in_threads_each_repeat():
    together = threading.Barrier(2, timeout=60)

    def learn(seed, callbacks=()):
        learner = tiny(seed=seed)
        for task in tasks()[:2]:
            learner.learn(task[:300], True, 30, callbacks=callbacks)
            learner.sample(3)
        return learner

    with ThreadPoolExecutor(2) as pool:  # the barrier makes their steps alternate
        found = list(pool.map(learn, (1, 2), [[lambda event: together.wait()]] * 2))
    assert same_weights(found[0], learn(1))
    assert same_weights(found[1], learn(2))


def test_samples_without_a_seed_follow_torchs_state():
    learner = taught(count=1)
    first, second, again = learner.sample(2), learner.sample(2), torch.manual_seed(0) and learner.sample(2)
    assert (torch.equal(first, second), torch.equal(first, again)) == (False, True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("few_examples")
def test_withholding_lasts_until_the_label_comes_again(method, tmp_path):
    def replayed(learner):
        replay = learner.state.replay()
        return {replay.table.clusters[row].label for row in replay.of(replay.table.weights())(2000).rows.tolist()}

    learner, (first, second, third) = taught(method, count=1), tasks()
    learner.learn(second[:300], True, 2, withhold=GROUPS[0])
    learner.save(tmp_path / "run")
    learner = fastlife.load(tmp_path / "run", device="cpu")
    learner.learn(third[:300], True, 2)
    assert replayed(learner) == {*GROUPS[1], *GROUPS[2]}
    assert len(learner.sample(2, label="Trouser")) == len(learner.sample(2, expert=0)) == 2
    assert learner.export(tmp_path / "model")["files"]
    learner.learn(scenarios.only(first, ["Trouser"]), True, 2)
    assert replayed(learner) == {"Trouser", *GROUPS[1], *GROUPS[2]}


@pytest.mark.parametrize("method", [*METHODS, "reservoir"])
def test_a_student_is_rebuilt_from_the_memories_alone(method):
    learner, tests = after_two_tasks(method), tasks("test", channels=1)[:2]
    before = learner.encode(tests[0])
    rebuilt = learner.rebuild(steps=1000)
    assert torch.equal(before, learner.encode(tests[0]))
    for test in tests:
        found = evaluate(rebuilt, test)
        assert found["mse"] < 1.5 * evaluate(learner, test)["mse"]
        assert found["accuracy"] > 0.7


def test_a_student_is_rebuilt_from_any_of_the_memories(tmp_path):
    learner, (first, second, third) = after_two_tasks("gmm"), tasks("test", channels=1)
    learner.rebuild([1], steps=300).save(tmp_path)
    rebuilt = fastlife.load(tmp_path, device="cpu")
    assert (rebuilt.experts, set(rebuilt.labels), len(rebuilt.tasks)) == ([1], set(GROUPS[1]), 1)
    assert evaluate(rebuilt, second)["mse"] < 1.5 * evaluate(learner, second)["mse"]
    assert evaluate(rebuilt, first)["mse"] > 3 * evaluate(learner, first)["mse"]
    assert rebuilt.learn(third, True, 2)["expert"] == 2
    with pytest.raises(InputError, match="cannot replay"):
        after_two_tasks("finetune").rebuild()


def test_a_new_domain_starts_the_students_moments_afresh():
    learner, counts = tiny(), []
    for task in tasks()[0][:300], tasks()[0][300:600], tasks()[1][:300]:
        learner.learn(task, True, 2)
        counts.append(
            [int(learner.state.student.optimiser_states[name]["count"]) for name in ("student", "classifier")]
        )
    assert counts == [[2, 2], [4, 4], [2, 6]]
