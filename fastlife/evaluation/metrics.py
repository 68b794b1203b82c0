"""Reconstruction quality, accuracy and Fréchet distances on one source."""

from typing import Any

import torch
from torch import Tensor

from fastlife import inference
from fastlife.data.sources import Source, name_of
from fastlife.data.tensors import tensors
from fastlife.features import extractors
from fastlife.learner import Learner
from fastlife.ops import Moments, frechet_distance
from fastlife.state import evaluating
from fastlife.training.vae import reconstruction_error

WINDOW = 7


def psnr(error: Tensor, values: int) -> Tensor:
    """[n] from each image's summed squared error, for a range of 1. A perfect image counts as 100 dB."""
    return -10 * (error / values).clamp(min=1e-10).log10()


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """[n] with scikit-image's defaults for a range of 1: a 7x7 uniform window and the sample covariance."""
    side = x.shape[2]
    offset = torch.arange(side, device=x.device)[:, None] - torch.arange(side - WINDOW + 1, device=x.device)
    # In float64: a variance is a small difference of large terms, which TF32 products would round away.
    box = ((offset >= 0) & (offset < WINDOW)).double() / WINDOW
    x, y = x.contiguous().double(), y.contiguous().double()
    mean_x, mean_y, squares, product = ((v @ box).mT @ box for v in (x, y, x * x + y * y, x * y))
    both, each, unbiased = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y, WINDOW**2 / (WINDOW**2 - 1)
    similarity = (2 * both + 0.01**2) * (2 * unbiased * (product - both) + 0.03**2)
    return (similarity / ((each + 0.01**2) * (unbiased * (squares - each) + 0.03**2))).mean((1, 2, 3)).float()


def evaluate(
    learner: Learner,
    source: Source,
    labels: Any = True,
    *,
    frechet: str | None = None,
    teacher: bool = False,
    expert: int | None = None,
) -> dict[str, Any]:
    """On the source's test split. `frechet` names the features for the distances of reconstructions and samples.

    With `teacher` or `expert`, a teacher of VAE experts answers in place of the student.
    """
    learner.state.require_learnt()
    reconstruct = inference.reconstructor(learner.state, teacher, expert)
    function = None if frechet is None else learner.state.extractors[frechet]
    sums, count, hits, labelled = torch.zeros(3, dtype=torch.float64), 0, 0, 0
    moments: dict[str, Moments] = {}
    with evaluating():
        for batch in learner.reader.batches(source, labels if learner.labels else None, "test", optional=True):
            outputs = []
            for x in tensors(batch.pixels, learner.device, 2**18):
                y = reconstruct(x)
                outputs += [y.cpu()] if function else []
                error = reconstruction_error(y, x)
                sums += torch.stack([error, psnr(error, x[0].numel()), ssim(x, y)]).sum(1).cpu()
            count += len(batch)
            if function:
                drawn = learner.sample(len(batch), expert, teacher=teacher, seed=count)
                for key, images in (
                    ("real", batch.pixels),
                    ("reconstructions", torch.cat(outputs)),
                    ("samples", drawn),
                ):
                    pixels = images.permute(0, 2, 3, 1).numpy() if isinstance(images, Tensor) else images
                    found = extractors.moments(function, pixels, learner.device)
                    moments[key] = moments[key] + found if key in moments else found
            if batch.labels is not None:
                pairs = zip(batch.labels, learner.predict(batch, teacher, expert), strict=True)
                correct = [str(label) == str(guess) for label, guess in pairs if label is not None]
                hits, labelled = hits + sum(correct), labelled + len(correct)
    result: dict[str, Any] = {"name": name_of(source), "count": count}
    result |= zip(("mse", "psnr", "ssim"), (sums / count).tolist(), strict=True)
    if labelled:
        result["accuracy"] = hits / labelled
    if function:
        real = moments.pop("real")
        result["frechet"] = {"features": frechet} | {
            key: float(frechet_distance(real, m)) for key, m in moments.items()
        }
    return result
