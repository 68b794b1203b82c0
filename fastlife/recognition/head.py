"""The student on a backbone: Gaussian classes with one covariance, worked out from the memory's sums alone.

Its constants were fitted on validation images of Caltech-101, PACS and CIFAR-100; docs/recognition.md has the method.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.memories.gaussian import ClassMoments, GaussianMemory, scatter_of
from fastlife.types import Label

USUAL_VARIANCE = 0.3  # of a class in all directions together, for classes that have shown none
ALIGNMENT = 2.0  # how far the angle to a class counts in the score, beside the distance to it
THRESHOLD = 2.5  # the score above which an image is unknown
FADING = 4.0  # how quickly the logits fall towards zero as the score passes the threshold
FADED = 5.0  # the score, in thresholds, at which they stop, so that rounding never changes their order
CLOSE = 0.35  # the cosine between two classes' means from which they are confused


def _shrinkage(width: int, freedom: int) -> float:
    """The ridge on the covariance, in units of its mean eigenvalue. Many images need less."""
    return min(1.0, max(0.1, 2.5 * width / max(1, freedom)))


def _sharpness(cosine: float, reliability: float, shrinkage: float) -> float:
    """The factor from cosines to calibrated logits. It is lower where the means are less certain."""
    return 41 * cosine**0.2 * reliability**0.75 / shrinkage**0.05


def _limit(classes: int, shrinkage: float) -> float:
    """What the score, before it is scaled, exceeds for 5% of familiar images."""
    limit = 1.45 if classes == 1 else math.exp(1.08 / math.sqrt(classes) - 0.35)
    return limit / shrinkage**0.05


class Classes(nn.Module):
    """In whitened features, an image belongs to the class whose mean lies at the smallest angle."""

    centre: Tensor
    whitening: Tensor  # [d, d]
    directions: Tensor  # [d, classes] to the means
    lengths: Tensor
    spreads: Tensor  # [classes] the squared distance from its mean that a new image of each has on average

    def __init__(self, moments: ClassMoments) -> None:
        super().__init__()
        means, counts, width = moments.means.double(), moments.counts.double(), moments.means.shape[1]
        values, vectors = torch.linalg.eigh(scatter_of([moments.scatter], width) / max(1, moments.freedom))
        values = values.clamp(min=0)
        varies = float(values.sum()) > 1e-4
        shrinkage = _shrinkage(width, moments.freedom)
        ridge = shrinkage * (float(values.sum()) if varies else USUAL_VARIANCE) / width
        # A new image lies further out than the learnt ones did. This is generalised cross-validation's estimate.
        learnt_distance = float((values / (values + ridge)).sum())
        distance = learnt_distance / (1 - learnt_distance / moments.freedom) if varies else width / shrinkage

        whitening, centre = vectors * (values + ridge).rsqrt(), means.mean(0)
        whitened = (means - centre) @ whitening
        lengths = whitened.norm(dim=1)
        noise = distance / counts  # in each mean's squared length
        signal = (lengths.square() - noise).clamp(min=0.05 * noise)
        cosine = signal / ((signal + distance) * (signal + noise)).sqrt()  # between a new image and its class's mean
        self.sharpness = _sharpness(float(cosine.mean()), float((signal / (signal + noise)).mean()), shrinkage)
        self.scale = THRESHOLD / _limit(len(means), shrinkage)

        buffers = {
            "centre": centre,
            "whitening": whitening,
            "directions": F.normalize(whitened).T.contiguous(),
            "lengths": lengths,
            "spreads": distance + noise,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.float())

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the score."""
        z = (features - self.centre) @ self.whitening
        length = z.norm(dim=1, keepdim=True) + 1e-6
        along = z @ self.directions
        cosines = along / length
        distance = ((length * length - along * (2 * self.lengths) + self.lengths.square()) / self.spreads).amin(1)
        score = distance * (cosines.amax(1) * -ALIGNMENT).exp() * self.scale
        trust = (score / THRESHOLD).clamp(1.0, FADED) ** -FADING  # an image far from every class is of none
        return cosines * self.sharpness * trust.unsqueeze(1), score


class Head(nn.Module):
    """Unlabelled images are one more Gaussian, which only the score asks."""

    def __init__(self, memory: GaussianMemory, labels: Sequence[Label]) -> None:
        super().__init__()
        labelled, unlabelled = memory.total(labelled=True), memory.total(labelled=False)
        self.classes = Classes(labelled.in_order([str(label) for label in labels])) if labelled else None
        self.unlabelled = Classes(unlabelled) if unlabelled else None

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        if self.classes is None:
            assert self.unlabelled is not None
            return {"score": self.unlabelled(features)[1]}
        logits, score = self.classes(features)
        if self.unlabelled is not None:
            score = score.minimum(self.unlabelled(features)[1])
        return {"score": score, "logits": logits}

    def neighbours(self, index: int) -> list[int]:
        """The classes that lie close to this one, nearest first."""
        assert self.classes is not None
        cosines = self.classes.directions[:, index] @ self.classes.directions
        return [
            other
            for other in cosines.argsort(descending=True)[:4].tolist()
            if other != index and cosines[other] > CLOSE
        ]
