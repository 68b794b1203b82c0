from pathlib import Path

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch.overrides import TorchFunctionMode

from fastlife import ops
from fastlife.evaluation import accuracy_matrix, evaluate, interpolation_error, summarise, transfer_curve
from fastlife.evaluation.metrics import ssim
from fastlife.features.extractors import pooled
from helpers import python, tasks, taught, tiny

pytestmark = pytest.mark.usefixtures("few_examples")


def test_metrics_match_scikit_image():
    learner, test = taught(steps=30), tasks("test")[0][:40]
    x, y = learner.preprocess(test), learner.reconstruct(test)
    pairs = list(zip(x.double().numpy(), y.double().numpy(), strict=True))
    result = evaluate(learner, test, frechet="pixels")
    assert result["count"] == 40
    assert result["mse"] == pytest.approx(np.mean([((a - b) ** 2).sum() for a, b in pairs]), rel=1e-5)
    assert result["psnr"] == pytest.approx(
        np.mean([peak_signal_noise_ratio(a, b, data_range=1) for a, b in pairs]), rel=1e-5
    )
    assert result["ssim"] == pytest.approx(
        np.mean([structural_similarity(a, b, data_range=1, channel_axis=0) for a, b in pairs]), abs=1e-4
    )
    assert result["accuracy"] == np.mean(np.array(learner.predict(test)) == test.labels)
    assert result["frechet"]["reconstructions"] == pytest.approx(
        float(ops.frechet_distance(pooled(x), pooled(y))), rel=1e-4
    )
    assert "accuracy" not in evaluate(learner, test.pixels)


def test_summary_of_an_accuracy_matrix():
    matrix = [[0.8, 0.99, 0.0], [0.9, 0.7, 0.0], [0.6, 0.7, 0.5]]
    assert summarise(matrix) == pytest.approx({"average_accuracy": 0.6, "forgetting": 0.15, "backward_transfer": -0.1})
    found = accuracy_matrix(tiny("finetune"), tasks()[:2], tasks("test")[:2], steps=60)
    assert found[0, 1] == 0
    assert summarise(found)["forgetting"] > 0.8


def test_transfer_and_interpolation():
    learner, task = tiny("lgaa"), tasks()[0].sample(1000)
    fresh, again = transfer_curve(learner, task[:500], steps=80), transfer_curve(learner, task[500:], steps=80)
    assert len(fresh) == 80
    assert again[0] < fresh[0] / 2
    one = task[np.zeros(4, int)]
    assert interpolation_error(learner, one, one) == pytest.approx(evaluate(learner, one)["mse"], rel=1e-4)


class RoundedProducts(TorchFunctionMode):
    """Matrix products of float32 as TF32 does them, with 10 bits of mantissa."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if "matmul" in function.__name__ and arguments[0].dtype == torch.float32:
            arguments = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in arguments]
        return function(*arguments, **options or {})


def test_tf32_products_change_neither_ssim_nor_the_score():
    learner, x = taught(count=1), 0.9 + 0.02 * torch.rand(2, 4, 3, 32, 32)
    expected = ssim(*x), learner.score(x[0]), x[0] @ x[1]
    with RoundedProducts():
        found = ssim(*x), learner.score(x[0]), x[0] @ x[1]
    assert list(map(torch.equal, found, expected)) == [True, True, False]


@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        ("torch.backends.fp32_precision = 'ieee'", "torch.backends.fp32_precision == 'ieee'"),
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision() == 'medium'"),
        ("torch.backends.cudnn.allow_tf32 = True", "torch.backends.cudnn.allow_tf32"),
    ],
)
def test_the_users_precision_settings_work_and_stay(tmp_path, setting, reading):
    script = f"import sys, torch, helpers; {setting}; helpers.taught().export(sys.argv[1]); print({reading})"
    result = python("-c", script, tmp_path, cwd=Path(__file__).parent)
    assert result.stdout == "True\n", result.stderr
