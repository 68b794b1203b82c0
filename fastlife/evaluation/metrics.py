"""Reconstruction quality, accuracy and Fréchet distances on one source."""

import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fastlife import inference
from fastlife.data import Images, reconciled
from fastlife.data.sources import Source, name_of
from fastlife.data.tensors import tensors
from fastlife.evaluation.classes import by_class
from fastlife.features import extractors
from fastlife.learner import Learner
from fastlife.ops import Moments, frechet_distance
from fastlife.state import evaluating
from fastlife.training.vae import reconstruction_error
from fastlife.types import Label

WINDOW = 7
log = logging.getLogger("fastlife")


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


class _Quality:
    """Of reconstructions and, with an extractor, of samples."""

    def __init__(self, learner: Learner, frechet: str | None, teacher: bool, expert: int | None) -> None:
        self.learner, self.frechet, self.teacher, self.expert = learner, frechet, teacher, expert
        self.reconstruct = inference.reconstructor(learner.state, teacher, expert)
        self.extractor = None if frechet is None else learner.state.extractors[frechet]
        self.sums, self.count = torch.zeros(3, dtype=torch.float64), 0
        self.moments: dict[str, Moments] = {}

    def _add_features(self, kind: str, images: Tensor) -> None:
        if self.extractor:
            found = Moments.of(extractors.extract(self.extractor, images.to(self.learner.device)))
            self.moments[kind] = self.moments[kind] + found if kind in self.moments else found

    def add(self, batch: Images) -> None:
        for x in tensors(batch.pixels, self.learner.device, 2**18):
            y = self.reconstruct(x)
            error = reconstruction_error(y, x)
            self.sums += torch.stack([error, psnr(error, x[0].numel()), ssim(x, y)]).sum(1).cpu()
            self._add_features("real", x)
            self._add_features("reconstructions", y)
        self.count += len(batch)
        if self.extractor:
            self._add_features("samples", self.learner.sample(len(batch), self.expert, None, self.teacher, self.count))

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = dict(zip(("mse", "psnr", "ssim"), (self.sums / self.count).tolist(), strict=True))
        if self.extractor:
            kinds = "reconstructions", "samples"
            distances = {kind: float(frechet_distance(self.moments["real"], self.moments[kind])) for kind in kinds}
            result["frechet"] = {"features": self.frechet} | distances
        return result


def _explain_labels(learner: Learner, name: str, truths: set[str]) -> None:
    """Says why there is no accuracy, or why it cannot be high."""
    strange = sorted(truths - set(map(str, learner.labels)))
    if learner.labels and not truths:
        log.warning(
            "%s has no labels, so it has no accuracy; give the folder that holds the class folders, or a label file",
            name,
        )
    elif strange:
        log.warning(
            "%s has labels that the run has not learnt, which count as wrong: %s", name, ", ".join(strange[:20])
        )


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
    draws = learner.state.parts.generative or frechet is not None
    quality = _Quality(learner, frechet, teacher, expert) if draws else None
    pairs: Counter[tuple[Label, Label]] = Counter()
    spelling: dict[Label | None, Label | None] = {None: None}
    count, batches = 0, learner.reading.batches if learner.labels else learner.reader.batches
    with evaluating():
        for batch in batches(source, labels if learner.labels else None, "test", True):
            count += len(batch)
            if quality:
                quality.add(batch)
            if batch.labels is not None:
                spelling |= {
                    label: reconciled(learner.labels, [label])[0] for label in set(batch.labels) - spelling.keys()
                }
                truths, guesses = (spelling[label] for label in batch.labels), learner.predict(batch, teacher, expert)
                pairs.update((truth, guess) for truth, guess in zip(truths, guesses, strict=True) if truth is not None)
    if labels is not None:
        _explain_labels(learner, name_of(source), {str(truth) for truth, _ in pairs})
    return (
        {"name": name_of(source), "count": count}
        | (quality.result() if quality else {})
        | (by_class(pairs) if pairs else {})
    )
