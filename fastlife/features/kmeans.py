"""k-means, with no small cluster."""

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST = 16  # images in a cluster whose centre is kept; fewer would say too much about single images


def nearest(x: Tensor, centres: Tensor) -> Tensor:
    return (centres.square().sum(1) - 2 * x @ centres.T).argmin(1)


def kmeans(x: Tensor, k: int) -> Tensor:
    """At most k centres, each the mean of `SMALLEST` rows or more. With fewer rows than that, one centre of zeros."""
    x = x[torch.randperm(len(x))[:8192]]
    centres = x[: max(1, min(k, len(x) // (2 * SMALLEST)))]
    for _ in range(15):
        members = F.one_hot(nearest(x, centres), len(centres)).T.to(x.dtype)
        members = members[members.sum(1) >= SMALLEST]
        centres = members @ x / members.sum(1, keepdim=True) if len(members) else torch.zeros_like(x[:1])
    return centres
