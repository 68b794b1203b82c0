"""Protocols without labels: reconstruction and samples after a sequence of domains."""

import time
from statistics import mean

import numpy as np
import torch

import fastlife
from bench.protocols.common import EXTRACTOR, Trial, accuracy, generated, read
from fastlife import ops
from fastlife.data import Images, Reader, scenarios
from fastlife.data.images import join
from fastlife.evaluation import interpolation_error
from fastlife.features import extractors
from fastlife.training.settings import TrainingSettings


def _mse(learner, images: Images, output: torch.Tensor) -> float:
    return float((output - learner.preprocess(images)).square().sum((1, 2, 3)).mean())


def _measure(trial: Trial, learner, tests: list[Images], start: float) -> dict:
    result = {"minutes": (time.perf_counter() - start) / 60, "experts": len(learner.experts)}
    result["mse"] = [_mse(learner, test, learner.reconstruct(test)) for test in tests]
    result["mean_mse"] = mean(result["mse"])
    result["student_parameters"] = sum(p.numel() for p in learner.state.student.parameters())
    if learner.config.preset == "paper":
        result["sampled_mse"] = [_mse(learner, t, learner.decode(learner.encode(t, sampled=True))) for t in tests]
    if learner.config.expert == "vae":
        result["mixture_mse"] = [_mse(learner, test, learner.reconstruct(test, teacher=True)) for test in tests]
    if not trial.brief:  # all domains together, 5,000 images in all
        real = join([test[: 5000 // len(tests)] for test in tests])
        function = learner.state.extractors[EXTRACTOR]
        sets = real, learner.reconstruct(real), learner.sample(len(real), seed=0)
        own, *others = (extractors.moments(function, learner.reader.read(s).pixels, learner.device) for s in sets)
        result["frechet_reconstructions"], result["frechet_samples"] = (
            float(ops.frechet_distance(own, m)) for m in others
        )
    return result


def domains(trial: Trial) -> dict:
    """MNIST, Fashion, IFashion and RMNIST as four tasks. D-TS then goes on to CIFAR-10, to compare with `stream`."""
    trains, tests = zip(*trial.four(), strict=True)
    start, learner = time.perf_counter(), trial.learner("dts")
    if learner.config.method == "joint":  # all together from the start, with as many updates as the sequence gets
        training = learner.config.of(TrainingSettings)
        learner.learn(join(trains), steps=sum(trial.steps or training.steps_for(len(train)) for train in trains))
    else:
        for train in trains:
            learner.learn(train, steps=trial.steps)
    result = _measure(trial, learner, list(tests), start)
    if (learner.config.method, learner.config.preset) != ("dts", "default"):
        return result
    result["rebuilt"] = _measure(trial, learner.rebuild(), list(tests), start)
    if trial.brief:
        return result
    result["interpolation_mse"] = interpolation_error(learner, tests[0], tests[1])
    for task, name in enumerate(["mnist", "fashion"]):
        judge, expert = trial.judge(trains[task]), learner.tasks[task]["expert"]
        for source in ("expert", "student"):  # the real-trained judge labels the samples for a new classifier
            samples = learner.sample(50_000, expert, teacher=source == "expert", seed=0)
            pupil = trial.judge(generated(learner, samples, judge.predict(samples)))
            result[f"{name}_{source}_replay_accuracy"] = accuracy(pupil, tests[task])
    train, test = trial.data("cifar10")
    learner.learn(train, steps=trial.steps)
    return result | {"with_cifar": _measure(trial, learner, [*tests, test], start)}


def two_sites(trial: Trial) -> dict:
    """The four domains, two at each of two sites, and then merged."""
    trains, tests = zip(*trial.four(), strict=True)
    start, sites = time.perf_counter(), [trial.learner("dts"), trial.learner("dts")]
    for number, train in enumerate(trains):
        sites[number // 2].learn(train, steps=trial.steps)
    return _measure(trial, fastlife.merge(sites, steps=trial.steps and 4 * trial.steps), list(tests), start)


def stream(trial: Trial) -> dict:
    """CGKD on the four and CIFAR-10 as one stream."""
    trains, tests = zip(*trial.four(), trial.data("cifar10"), strict=True)
    start, learner = time.perf_counter(), trial.learner("cgkd")
    learner.learn(join(trains), steps=trial.steps and trial.steps * len(trains))
    return _measure(trial, learner, list(tests), start)


def class_stream(trial: Trial) -> dict:
    """Thesis eq. 6.2: each of the five domains in five parts of two classes, as one stream."""
    trains, tests = zip(*trial.four(), trial.data("cifar10"), strict=True)
    start, learner = time.perf_counter(), trial.learner("cgkd")
    learner.learn(
        join([part for train in trains for part in scenarios.split(train)]), steps=trial.steps and trial.steps * 25
    )
    return _measure(trial, learner, list(tests), start)


def returns(trial: Trial) -> dict:
    """CGKD's behaviour: A, B, A, B; and six domains under a budget of three experts."""
    (a, a_test), (b, b_test) = trial.data("mnist"), trial.data("fashion-mnist")
    learner = trial.learner("cgkd")
    learner.learn(join([a[:12_800], b[:12_800], a[12_800:25_600], b[12_800:25_600]]), steps=trial.steps)
    result = {
        "abab_experts": len(learner.experts),
        "abab_mse": [_mse(learner, test, learner.reconstruct(test)) for test in (a_test, b_test)],
        "batches_to_notice": [(t["end_noticed"] - t["start"] - t["images"]) / 64 for t in learner.tasks[:-1]],
    }
    pairs = [
        *trial.four()[:3],
        tuple(map(scenarios.inverted, trial.data("mnist"))),
        trial.data("cifar10"),
        trial.four()[3],
    ]
    for budget in (32, 3):
        learner = trial.learner("cgkd", max_experts=budget)
        learner.learn(join([train[:6400] for train, _ in pairs]), steps=trial.steps)
        result[f"budget_{budget}_experts"] = len(learner.experts)
        result[f"budget_{budget}_mse"] = [_mse(learner, test, learner.reconstruct(test)) for _, test in pairs]
    return result


def expansion(trial: Trial) -> dict:
    """The scores of known and new sets, over five seeds, after one update a task."""
    names = ["mnist", "fashion-mnist", "cifar10", "omniglot"]
    sets = [(read(name, "train"), read(name, "train" if trial.validate else "test")) for name in names]
    sets.insert(2, tuple(map(scenarios.inverted, sets[1])))
    digits = [scenarios.only(sets[0][0], pair) for pair in ([0, 1], [2, 3])]
    photos, maps = (read(f"facades-{kind}", "train") for kind in ("photo", "label"))
    result, wrong = {}, 0
    for count in (200, 5000):
        known, new = [], []
        for seed in range(5):
            trial.seed = seed
            for sequence in sets, [(d, d) for d in digits], [(s[::2], s[1::2]) for s in (photos, maps)]:
                learner = trial.learner("dts", student_width=2, width=2)
                for train, _ in sequence:
                    record = learner.learn(train.sample(count, seed), steps=1)
                    new += [min(record["scores"])] if record["scores"] else []
                    wrong += record["decision"] != "expand"
                for expert, (_, fresh) in enumerate(sequence):
                    decision = learner.check(fresh.sample(count, seed + 100))
                    known.append(min(decision["scores"]))
                    wrong += decision["expert"] != expert
        result |= {f"highest_known_{count}": max(known), f"lowest_new_{count}": min(new)}
    return result | {"wrong_decisions": wrong}


def novelty(trial: Trial) -> dict:
    """AUROC of the score, for a learnt domain's test images against an unseen domain's."""
    result = {}
    for pair in ("mnist", "fashion-mnist"), ("fashion-mnist", "cifar10"):
        for learnt, unseen in pair, pair[::-1]:
            learner = trial.learner("dts")
            learner.learn(trial.data(learnt)[0], steps=1)  # the score does not depend on training
            inside, outside = (learner.score(trial.data(name)[1]) for name in (learnt, unseen))
            result[f"{learnt} against {unseen}"] = float(
                torch.searchsorted(inside.sort().values, outside).double().mean() / len(inside)
            )
    return result


def translation(trial: Trial) -> dict:
    """Facade label maps to photos, MNIST to its negative, then photos to label maps, at 64 pixels."""
    reader, learner = Reader(64, 3), trial.learner("gmm", size=64, augment=2.0, min_steps=2000)
    digits = reader.read(read("mnist", "train")[:2000])
    facades = read("facades-label", "train", 64), read("facades-photo", "train", 64)
    tasks = {"facades": facades, "digits": (digits, scenarios.inverted(digits)), "label_maps": facades[::-1]}
    result, first = {}, None
    for name, (source, target) in tasks.items():
        order = np.random.default_rng(0).permutation(len(source))
        fifth = len(order) // 5
        test, train = (
            (order[fifth : 2 * fifth], order[2 * fifth :]) if trial.validate else (order[:fifth], order[fifth:])
        )
        learner.learn(source[train].pixels, targets=target[train].pixels, steps=trial.steps)
        output = learner.translate(source[test])
        first = first or (source[test], output)
        average = learner.preprocess(target[train]).mean(0)
        result |= {
            f"{name}_mse": _mse(learner, target[test], output),
            f"{name}_mean_image_mse": _mse(learner, target[test], average),
        }
        colours = (learner.preprocess(target[test]) - average).mean((2, 3), keepdim=True)
        result[f"{name}_known_colour_mse"] = _mse(learner, target[test], average + colours)
    return result | {"first_task_change": float((learner.translate(first[0]) - first[1]).abs().max())}
