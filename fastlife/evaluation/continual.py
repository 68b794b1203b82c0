"""Measures over a sequence of tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastlife.data.sources import Source
from fastlife.errors import InputError
from fastlife.evaluation.metrics import evaluate
from fastlife.learner import Learner
from fastlife.learning import Request, learn_task
from fastlife.reading import Reading, shared
from fastlife.training.vae import reconstruction_error


def accuracy_matrix(
    learner: Learner, tasks: Sequence[Source], tests: Sequence[Source], steps: int | None = None
) -> Any:
    """Learns the labelled tasks in turn. Entry [i, j] is the accuracy on test j after task i."""
    rows = []
    for task in tasks:
        learner.learn(task, True, steps)
        rows.append([evaluate(learner, test)["accuracy"] for test in tests])
    return np.array(rows)


def summarise(matrix: Any) -> dict[str, float]:
    """Average accuracy at the end; the mean drop from each earlier task's best; the mean change since it was learnt."""
    r = np.asarray(matrix, dtype=float)
    if r.ndim != 2 or r.shape[0] != r.shape[1] or len(r) < 2:
        raise InputError(f"the matrix is {r.shape}; give a square one, of at least two tasks")
    best = np.tril(r)[:-1, :-1].max(0)
    return {
        "average_accuracy": float(r[-1].mean()),
        "forgetting": float((best - r[-1, :-1]).mean()),
        "backward_transfer": float((r[-1] - r.diagonal())[:-1].mean()),
    }


def interpolation_error(learner: Learner, first: Source, second: Source, pairs: int = 1000) -> float:
    """Thesis eq. 5.24: the MSE between `second` and the decoding of 0.2 of first's latent and 0.8 of its own."""
    a, b = (
        learner.reader.read(source, split="test").sample(pairs, seed) for seed, source in enumerate((first, second))
    )
    count, width = min(len(a), len(b)), learner.state.student.z_width
    latent = learner.encode(b[:count])
    latent[:, :width] = torch.lerp(learner.encode(a[:count])[:, :width], latent[:, :width], 0.8)
    return float(reconstruction_error(learner.decode(latent), learner.preprocess(b[:count])).mean())


def transfer_curve(learner: Learner, source: Source, labels: Any = None, steps: int | None = None) -> list[float]:
    """Thesis eq. 3.21: learns the task, and returns the MSE on each batch just before the update on it.

    Set it beside a new learner's curve to see what the earlier tasks have transferred.
    """
    curve: list[float] = []

    def note(event: dict[str, Any]) -> None:
        if "mse" in event.get("losses", ()):
            curve.append(event["losses"]["mse"])

    learn_task(
        learner.state,
        shared(Reading(learner.state).task(source, labels)),
        Request(steps, callbacks=[note], report_every=1),
    )
    return curve
