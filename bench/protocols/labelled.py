"""Protocols with labels. Accuracies are percentages."""

import time
from dataclasses import replace
from statistics import mean

import torch

from bench.protocols.common import Trial, accuracy, generated
from fastlife.data import scenarios
from fastlife.evaluation import summarise


def _sequence(trial: Trial, learner, pairs: list, task_known: bool = False) -> dict:
    seconds, matrix, tests = 0.0, [], [test for _, test in pairs]
    for train, _ in pairs:
        start = time.perf_counter()
        learner.learn(train, True, trial.steps)
        seconds += time.perf_counter() - start
        matrix.append([accuracy(learner, test) for test in tests])
    result = {"minutes": seconds / 60, "experts": len(learner.experts), "accuracy": matrix[-1], **summarise(matrix)}
    if task_known:
        experts = [task["expert"] for task in learner.tasks]
        result["task_known"] = mean(accuracy(learner, t, expert=e) for t, e in zip(tests, experts, strict=True))
    return result


def _split(trial: Trial, name: str) -> dict:
    learner = trial.learner("dts")
    pairs = list(zip(*map(scenarios.split, trial.data(name)), strict=True))
    return _sequence(trial, learner, pairs, task_known=learner.config.method == "gmm")


def split_mnist(trial: Trial) -> dict:
    """Five tasks of two digits. One classifier names all ten, with no task identity."""
    return _split(trial, "mnist")


def split_fashion_mnist(trial: Trial) -> dict:
    """The same for Fashion-MNIST, where classes of different tasks look alike."""
    return _split(trial, "fashion-mnist")


def permuted_mnist(trial: Trial) -> dict:
    """Ten permutations, with dense networks, since a permutation leaves nothing for a convolution."""
    learner = trial.learner("gmm", network="mlp", channels=1, augment=0.0)
    pairs = [[scenarios.permuted(part, seed) for part in trial.data("mnist", channels=1)] for seed in range(10)]
    return _sequence(trial, learner, pairs, task_known=True)


def labelled_domains(trial: Trial) -> dict:
    """MNIST, Fashion, IFashion and RMNIST with the labels 0 to 9 shared, as in the thesis."""
    return _sequence(trial, trial.learner("dts"), trial.four())


def lgaa(trial: Trial) -> dict:
    """MNIST, then Fashion. The classifier's settings were chosen on the validation split."""
    learner = trial.learner("lgaa", classifier_width=64, classifier_effort=4.0, augment=0.5, distil=0.9)
    return _sequence(trial, learner, trial.four()[:2])


def lgaa_semi(trial: Trial) -> dict:
    """MNIST with 1,000 labels, then Fashion with 10,000, as in the thesis."""
    pairs = [
        (replace(train, labels=[label if i < count else None for i, label in enumerate(train.labels)]), test)
        for (train, test), count in zip(trial.four()[:2], (1000, 10_000), strict=True)
    ]
    return _sequence(trial, trial.learner("lgaa"), pairs)


def cycle(trial: Trial) -> dict:
    """One class a task. Acc: a real-trained classifier on generated images. r-Acc: the other way round."""
    result = {}
    for name in ("mnist", "fashion-mnist"):
        (train, test), learner = trial.data(name, channels=1), trial.learner("cycle-cvae", channels=1)
        start = time.perf_counter()
        for task in scenarios.split(train, 1):
            learner.learn(task, True, trial.steps)
        result[f"{name}_minutes"] = (time.perf_counter() - start) / 60
        samples = torch.cat([learner.sample(5000, label=label, seed=label) for label in range(10)])
        images = generated(learner, samples, [label for label in range(10) for _ in range(5000)])
        result[f"{name}_acc"], result[f"{name}_r_acc"] = (
            accuracy(trial.judge(train), images),
            accuracy(trial.judge(images), test),
        )
    return result
