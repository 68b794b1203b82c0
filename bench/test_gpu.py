from dataclasses import replace

import pytest
import torch

from fastlife.speed import distance_cases, network_cases, step_cases, stock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda", 0)
SHAPES = [
    {"size": 64, "width": 64, "student_width": 64},
    {"batch": 256, "student_batch": 256},
    {"size": 128},
    {"width": 128, "student_width": 128},
    {"network": "thesis", "student_batch": 64},
]


def test_training_step(compare):
    compare(step_cases.training_step(device=CUDA, compiled=True))


@pytest.mark.parametrize("settings", SHAPES, ids=str)
def test_training_step_on_other_shapes(compare, settings):
    compare(step_cases.training_step(device=CUDA, **settings))


@pytest.mark.parametrize(("width", "size"), [(32, 32), (128, 64), (16, 128)])
def test_critic_step(compare, width, size):
    compare(network_cases.critic_step(width, size, device=CUDA, compiled=size == 32))


def test_critic_step_in_a_graph(compare):
    case = network_cases.critic_step(device=CUDA, compiled=True)
    others = {name: stock.in_graph(work, CUDA) for name, work in case.stock.items()}
    compare(replace(case, name=f"{case.name}, in a graph", ours=stock.in_graph(case.ours, CUDA), stock=others))


@pytest.mark.parametrize("r1", [False, True])
def test_residual_critic_step(compare, r1):
    compare(network_cases.critic_step(128, device=CUDA, kind="ResNet", r1=r1))


def test_unet(compare):
    compare(network_cases.unet_step(device=CUDA))


def test_features(compare):
    compare(network_cases.pretrained_features("resnet18@64", 256, CUDA))


@pytest.mark.parametrize("groups", [[4] * 16, [64] * 8, [1, 40, 3, 17, 0, 9, 70, 5]], ids=["16x4", "8x64", "ragged"])
def test_experts_forward(compare, groups):
    compare(network_cases.experts_forward(groups, device=CUDA, compiled=groups[0] == 64))


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("shape", [(5000, 2048), (50_000, 2048), (5000, 768)], ids=str)
def test_moments(compare, shape, backend):
    compare(distance_cases.moments(*shape, CUDA, backend))


@pytest.mark.parametrize("rows", [200, 5000])
def test_distance(compare, rows):
    compare(distance_cases.distance(rows, 2048, CUDA))
