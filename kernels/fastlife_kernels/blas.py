"""Products that go to cuBLAS, whose float64 rate is above Triton's."""

import itertools

import torch
from torch import Tensor

BAND, MOST_BANDS = 256, 8  # narrower products would not fill a large GPU


def symmetric_gram(x: Tensor, shift: Tensor | None) -> Tensor:
    """(x - shift)^T (x - shift) in float64. Only the lower triangle is multiplied, in bands, and then mirrored."""
    x, width = x.double() if shift is None else x - shift, x.shape[1]
    bands = max(1, min(MOST_BANDS, width // BAND))
    edges = [*(width * band // bands // 64 * 64 for band in range(bands)), width]
    out = x.new_empty(width, width)
    for start, end in itertools.pairwise(edges):
        torch.mm(x[:, start:end].T, x[:, :end], out=out[start:end, :end])
        out[:start, start:end] = out[start:end, :start].T
    return out
