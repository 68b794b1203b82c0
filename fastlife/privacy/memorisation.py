"""How much better a student reconstructs the images that it learnt than those held out of the same task."""

import math
from collections.abc import Callable
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.data.tensors import tensors
from fastlife.privacy.guard import Shown
from fastlife.types import Array

MEASURED = 256  # learnt images
THUMBNAIL = 8  # pixels a side


class Gap(TypedDict):
    db: float
    error: float  # its standard error
    held_out: int


def _psnr(output: Tensor, images: Tensor) -> Tensor:
    return -10 * ((output - images).square().mean((1, 2, 3)) + 1e-5).log10()


def _gains(reconstruct: Callable[[Tensor], Tensor], pixels: Array, device: torch.device) -> Tensor:
    """[n] in dB over a thumbnail. That takes out how hard each image is, which would hide the gap among so few."""
    gains = []
    for x in tensors(pixels, device):
        thumbnail = F.interpolate(F.adaptive_avg_pool2d(x, THUMBNAIL), x.shape[2], mode="bicubic")
        gains.append(_psnr(reconstruct(x), x) - _psnr(thumbnail, x))
    return torch.cat(gains).cpu()


def gap(reconstruct: Callable[[Tensor], Tensor], shown: Shown, device: torch.device) -> Gap | None:
    """None where nothing was held out."""
    if not len(shown.held_out):
        return None
    if not len(shown.learnt):  # a handful are all held out, so the student is the same as without them
        return Gap(db=0.0, error=0.0, held_out=len(shown.held_out))
    measured = shown.learnt[:: math.ceil(len(shown.learnt) / MEASURED)]
    learnt, held_out = (_gains(reconstruct, shown.pixels[rows], device) for rows in (measured, shown.held_out))
    spread = float(torch.cat([learnt - learnt.mean(), held_out - held_out.mean()]).std())
    error = spread * math.sqrt(1 / len(learnt) + 1 / len(held_out))
    return Gap(db=round(float(learnt.mean() - held_out.mean()), 2), error=round(error, 2), held_out=len(held_out))
