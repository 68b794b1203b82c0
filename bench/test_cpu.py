import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance

from fastlife.speed import distance_cases, network_cases, step_cases

RAGGED = [1, 40, 3, 17, 0, 9, 70, 5]
SHAPES = [{"width": 48, "student_width": 48}, {"channels": 1}, {"size": 64}, {"batch": 16, "student_batch": 16}]


def torchmetrics_distance(x, y):
    features = torch.nn.Identity()
    features.num_features = x.shape[1]
    metric = FrechetInceptionDistance(features)
    metric.update(x, real=True)
    metric.update(y, real=False)
    return metric.compute()


def test_training_step(compare):
    compare(step_cases.training_step(compiled=True))


@pytest.mark.parametrize("settings", SHAPES, ids=str)
def test_training_step_on_other_shapes(compare, settings):
    compare(step_cases.training_step(**settings))


def test_training_step_with_many_experts(compare):
    compare(step_cases.training_step(31))


def test_training_step_on_the_thesiss_networks(compare):
    compare(step_cases.training_step(1, compiled=True, network="thesis", student_batch=64))


@pytest.mark.parametrize("method", ["cgkd", "gmm", "lgaa", "cycle-cvae"])
def test_each_methods_step(compare, method):
    compare(step_cases.method_step(method))


@pytest.mark.parametrize("kind", ["bare", "wrapped", "spectral norm", "label", "patch", "thesis"])
def test_critic_step(compare, kind):
    compare(network_cases.critic_step(kind=kind, compiled=True))


@pytest.mark.parametrize("r1", [False, True])
@pytest.mark.parametrize(("kind", "width"), [("ResNet", 128), ("R3GAN", 64)])
def test_residual_critic_step(compare, kind, width, r1):
    compare(network_cases.critic_step(width, kind=kind, r1=r1, compiled=True))


@pytest.mark.parametrize("shape", [(128, 32, 64, 3), (64, 64, 64, 3), (32, 32, 1, 3), (80, 32, 100, 1)], ids=str)
def test_critic_step_on_other_shapes(compare, shape):
    compare(network_cases.critic_step(*shape))


@pytest.mark.parametrize("shape", [(32, 32, 64), (64, 16, 50)], ids=str)
def test_unet(compare, shape):
    compare(network_cases.unet_step(*shape, compiled=True))


@pytest.mark.parametrize(("model", "batch"), [("resnet18@64", 256), ("resnet18@224", 20)])
def test_features(compare, model, batch):
    compare(network_cases.pretrained_features(model, batch))


@pytest.mark.parametrize("groups", [[4] * 16, [5] * 12, [64] * 8, RAGGED], ids=["16x4", "12x5", "8x64", "ragged"])
def test_experts_forward(compare, groups):
    compare(network_cases.experts_forward(groups, compiled=True))


@pytest.mark.parametrize("shape", [([1], 32, 32, 3), ([4] * 16, 64, 32, 3), (RAGGED, 32, 64, 3)], ids=str)
def test_experts_forward_on_other_shapes(compare, shape):
    compare(network_cases.experts_forward(*shape))


def test_experts_forward_on_the_thesiss_networks(compare):
    compare(network_cases.experts_forward([8] * 4, compiled=True, network="thesis"))


@pytest.mark.parametrize("peer", [None, ("torchmetrics", torchmetrics_distance)], ids=["pytorch", "torchmetrics"])
@pytest.mark.parametrize("shape", [(200, 2048), (1000, 512), (5000, 2048)], ids=str)
def test_distance(compare, shape, peer):
    compare(distance_cases.distance(*shape, peer=peer))


@pytest.mark.parametrize("nearest", [False, True])
def test_distances_to_many(compare, nearest):
    compare(distance_cases.to_many(16, 200, 2048, nearest=nearest))


def test_moments(compare):
    compare(distance_cases.moments(5000, 2048))


@pytest.mark.parametrize("check", [distance_cases.expansion_check, distance_cases.generated_check])
@pytest.mark.parametrize(("features", "images"), [("appearance", 5000), ("resnet18@64", 200)])
def test_expansion_check(compare, check, features, images):
    compare(check(8, images, features=features))
