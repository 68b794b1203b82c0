"""How unfamiliar an image is: its Mahalanobis distance to the nearest domain's appearance.

It comes from the moments of the real images, so it is never forgotten. The student's reconstruction error
would rate simple unseen images as familiar.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastlife.features.appearance import appearance
from fastlife.ops import Moments

RIDGE = 1e-3
THRESHOLD = 1.5  # the score above which an image is unknown


class Novelty(nn.Module):
    """A domain's own images score about 1."""

    mean: Tensor  # [domains, features]
    whitening: Tensor  # [domains, features, features]

    def __init__(self, signatures: Sequence[Moments]) -> None:
        super().__init__()
        covariance = torch.stack([moments.covariance for moments in signatures])
        values, vectors = torch.linalg.eigh(covariance)
        expected = (values / (values + RIDGE)).sum(1).clamp(min=1)  # the squared distance of the domain's own images
        whitening = vectors * ((values + RIDGE) * expected[:, None]).rsqrt()[:, None]
        self.register_buffer("mean", torch.stack([moments.mean for moments in signatures]).float())
        self.register_buffer("whitening", whitening)  # in float64, since float32 products may be TF32

    def distances(self, images: Tensor) -> Tensor:
        """[domains, n]."""
        centred = appearance(images) - self.mean[:, None]
        return (centred.to(self.whitening.dtype) @ self.whitening).norm(dim=2).float()

    def forward(self, images: Tensor) -> Tensor:
        return self.distances(images).amin(0)
