import functools

import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance

from fastlife.speed import cases
from fastlife.speed.timing import Case

RAGGED = [1, 40, 3, 17, 0, 9, 70, 5]


def torchmetrics_distance(x, y):
    features = torch.nn.Identity()
    features.num_features = x.shape[1]
    metric = FrechetInceptionDistance(features)
    metric.update(x, real=True)
    metric.update(y, real=False)
    return metric.compute()


def test_training_step(compare):
    compare(cases.training_step(compiled=True), 2)


@pytest.mark.parametrize(
    "settings",
    [{"width": 48, "student_width": 48}, {"channels": 1}, {"size": 64}, {"batch": 16, "student_batch": 16}],
    ids=str,
)
def test_training_step_on_other_shapes(compare, settings):
    compare(cases.training_step(**settings), 2)


def test_step_against_the_number_of_experts(compare):
    few, many = (cases.training_step(experts - 1) for experts in (2, 32))
    compare(Case("D-TS step with 32 experts", many.device, many.ours, {"fastlife with 2": few.ours}), 0.8)


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("width", [32, 64, 128])
def test_critic_step(compare, width, size):
    compare(cases.critic_step(width, size), 2)


@pytest.mark.parametrize(
    "shape", [(32, 32, 1, 3), (32, 32, 256, 3), (48, 32, 17, 3), (80, 32, 100, 1), (128, 32, 1, 3)], ids=str
)
def test_critic_step_on_other_shapes(compare, shape):
    compare(cases.critic_step(*shape), 2)


@pytest.mark.parametrize(
    ("groups", "target"), [([4] * 16, 3), ([64] * 8, 2), (RAGGED, 2)], ids=["16x4", "8x64", "ragged"]
)
def test_experts_forward(compare, groups, target):
    compare(cases.experts_forward(groups, compiled=True), target)


@pytest.mark.parametrize(
    "shape", [([1], 32, 32, 3), ([32] * 8, 48, 32, 1), ([4] * 16, 64, 32, 3), (RAGGED, 32, 64, 3)], ids=str
)
def test_experts_forward_on_other_shapes(compare, shape):
    compare(cases.experts_forward(*shape), 2)


@pytest.mark.parametrize(("rows", "columns", "target"), [(200, 2048, 400), (5000, 2048, 3), (1000, 512, 2)])
def test_distance(compare, rows, columns, target):
    compare(cases.distance(rows, columns, peer=("torchmetrics", torchmetrics_distance)), target)


@pytest.mark.parametrize("alike", [False, True])
def test_nearest(compare, alike):
    compare(cases.nearest(16, 200, 2048, alike=alike), 2)


def test_moments(compare):
    compare(cases.moments(5000, 2048), 2)


@pytest.mark.parametrize(("features", "images"), [("appearance", 5000), ("resnet18@64", 200)])
def test_expansion_check(compare, features, images):
    compare(cases.expansion_check(8, images, features=features), 8)


@pytest.mark.parametrize("op", ["critic", "experts"])
def test_auto_on_convolutions_that_winograd_does_not_cover(compare, op):
    build = {"critic": cases.critic_step, "experts": functools.partial(cases.experts_forward, [8] * 4, 16)}[op]
    compare(build(network="thesis"), 0.95)


@pytest.mark.parametrize("method", ["cgkd", "gmm", "lgaa", "cycle-cvae"])
def test_each_methods_step(compare, method):
    compare(cases.method_step(method), 2)
