"""How well experts and students draw photographs. Each protocol also saves their samples in build/samples.

The judge's network takes no part in training. The *distance* is the Fréchet distance in its features from samples to
the test images. The *probe* is the test accuracy, in percent, of a shared-covariance classifier fitted on the samples.
"""

import time
from pathlib import Path

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bench.protocols.common import EXTRACTOR, PACS_DOMAINS, Trial, accuracy, data_path, generated
from fastlife import ops, pictures
from fastlife.data import Images, Reader, scenarios
from fastlife.data.images import join
from fastlife.features import extractors

SAMPLES = 2000
DRAWERS = "expert", "student"


def _judged(trial: Trial, samples: Images, test: Images) -> dict:
    device = torch.device(trial.device)
    extractor = extractors.extractor(EXTRACTOR, device)
    drawn, real = (extractors.rows(extractor, images.pixels, device) for images in (samples, test))
    probe = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(drawn, samples.labels)
    return {"distance": float(ops.frechet_distance(drawn, real)), "probe": 100 * probe.score(real, test.labels)}


def _drawn(trial: Trial, learner, drawer: str, test: Images, name: str) -> dict:
    """Equally many samples of each of the test images' labels."""
    labels = sorted(set(test.labels))
    count, teacher = SAMPLES // len(labels), drawer == "expert"
    samples = [learner.sample(count, label=label, teacher=teacher, seed=seed) for seed, label in enumerate(labels)]
    picture = Path("build", "samples", f"{name}-{drawer}.png")
    picture.parent.mkdir(parents=True, exist_ok=True)
    pictures.grid(torch.cat([own[:12] for own in samples]), 12).save(picture)
    return _judged(trial, generated(learner, torch.cat(samples), np.repeat(labels, count).tolist()), test)


def _minutes_to_learn(trial: Trial, learner, tasks: list[Images]) -> float:
    start = time.perf_counter()
    for task in tasks:
        learner.learn(task, True, trial.steps, minutes=trial.minutes)
    return (time.perf_counter() - start) / 60


def _in_turn(trial: Trial, learner, tasks: list[Images], test: Images, name: str) -> dict:
    result = {"training_minutes": _minutes_to_learn(trial, learner, tasks)}
    result["updates"] = [task["steps"] for task in learner.tasks]  # as planned; --minutes may leave some out
    result["real"] = _judged(trial, join(tasks).sample(SAMPLES), test)
    return result | {drawer: _drawn(trial, learner, drawer, test, name) for drawer in DRAWERS}


def draw_cifar10(trial: Trial) -> dict:
    """CIFAR-10 as one labelled task."""
    train, test = trial.data("cifar10")
    return _in_turn(trial, trial.learner("dts"), [train], test, "cifar10")


def draw_pacs(trial: Trial) -> dict:
    """PACS's four domains in turn, at 64 pixels."""
    reader, folders = Reader(64, 3), [data_path(f"photos/pacs/{domain}") for domain in PACS_DOMAINS]
    trains, tests = ([reader.read(folder, True, split) for folder in folders] for split in ("train", "test"))
    if trial.validate:
        tests = [train[::6] for train in trains]
        trains = [train[np.flatnonzero(np.arange(len(train)) % 6)] for train in trains]
    return _in_turn(trial, trial.learner("dts", size=64), trains, join(tests), "pacs")


def _split(trial: Trial, name: str) -> dict:
    (train, test), learner = trial.data(name), trial.learner("dts")
    (first, *others), first_test = scenarios.split(train), scenarios.split(test)[0]
    minutes = _minutes_to_learn(trial, learner, [first])
    before = {drawer: _drawn(trial, learner, drawer, first_test, "split-first") for drawer in DRAWERS}
    minutes += _minutes_to_learn(trial, learner, others)
    after = {drawer: _drawn(trial, learner, drawer, first_test, "split-last") for drawer in DRAWERS}
    return {"training_minutes": minutes, "accuracy": accuracy(learner, test), "just_after": before, "at_the_end": after}


def split_cifar10(trial: Trial) -> dict:
    """Five tasks of two classes with no backbone, and the first task's samples just after it and at the end."""
    return _split(trial, "cifar10")


def split_whole_cifar10(trial: Trial) -> dict:
    """The same on all 50,000 training images."""
    return _split(trial, "whole-cifar10")
