import functools
import subprocess
import sys

import torch
from torch import nn

import fastlife
from fastlife.data import scenarios
from fastlife.snapshots import snapshot
from fastlife_export.batches import Format
from fastlife_export.inputs import read_all
from fastlife_export.preprocess import to_uint8

METHODS = ["dts", "cgkd", "gmm", "lgaa", "cycle-cvae"]
TINY = {
    "backbone": "none",
    "width": 4,
    "student_width": 4,
    "classifier_width": 4,
    "latent": 8,
    "expert_latent": 8,
    "batch": 16,
    "student_batch": 16,
}
GROUPS = [["T-shirt", "Trouser"], ["Sandal", "Sneaker"], ["Bag", "Ankle boot"]]


def error(actual, expected):
    actual, expected = (torch.as_tensor(t).detach().double().cpu() for t in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


@functools.cache
def tasks(split="train", size=32, channels=3):
    """Three unlike tasks of two classes each: 1,000 training or 200 test images."""
    images = scenarios.embedded(split, size, channels)
    first, second, third = (scenarios.only(images, group) for group in GROUPS)
    return first, scenarios.inverted(second), third


def tiny(method="dts", device="cpu", **settings):
    return fastlife.create(method, device=device, **TINY | settings)


def taught(method="dts", labels=True, count=2, steps=4, **settings):
    learner = tiny(method, **settings)
    for task in tasks("train", learner.config.size, learner.config.channels)[:count]:
        learner.learn(task[:300], labels or None, steps)
    return learner


def own_backbone(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(3, 12, 4, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten())


def recogniser(*learnt):
    """The method gaussian on a small random backbone, after these labelled tasks."""
    learner = fastlife.create("gaussian", device="cpu", backbone=own_backbone(), backbone_side=32)
    for task in learnt:
        learner.learn(task, True)
    return learner


def same_weights(a, b):
    first, second = snapshot(a.state)[1], snapshot(b.state)[1]
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def read_image(picture, size, channels):
    """One picture as the runtime reads it: uint8 [size, size, channels]."""
    (batch,) = read_all([picture], Format(size, channels, None))
    return to_uint8(batch.pixels[0])
