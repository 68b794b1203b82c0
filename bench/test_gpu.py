import pytest
import torch

from fastlife.speed import cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda", 0)


def test_training_step(compare):
    """The targets are 1.5x the best stock graph, and 5x eager."""
    compare(cases.training_step(device=CUDA, compiled=True), 1.5)


@pytest.mark.parametrize(
    "settings", [{"size": 64, "width": 64, "student_width": 64}, {"batch": 256, "student_batch": 256}], ids=str
)
def test_training_step_on_other_shapes(compare, settings):
    compare(cases.training_step(device=CUDA, **settings), 1.5)


@pytest.mark.parametrize(("width", "size"), [(32, 32), (128, 64)])
def test_critic_step(compare, width, size):
    compare(cases.critic_step(width, size, device=CUDA), 2)


@pytest.mark.parametrize("groups", [[4] * 16, [64] * 8, [1, 40, 3, 17, 0, 9, 70, 5]], ids=["16x4", "8x64", "ragged"])
def test_experts_forward(compare, groups):
    compare(cases.experts_forward(groups, device=CUDA), 3)


@pytest.mark.parametrize("shape", [(5000, 2048), (50_000, 2048), (5000, 768)], ids=str)
def test_moments(compare, shape):
    compare(cases.moments(*shape, CUDA), 2)


@pytest.mark.parametrize("rows", [200, 5000])
def test_distance(compare, rows):
    compare(cases.distance(rows, 2048, CUDA), 2)
