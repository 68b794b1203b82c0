"""Patchworks: new images with the look of a group of images, and the content of none of them.

A patchwork is the group's mean image, plus what sets several of its members apart from that mean. Each of those
deviations is moved, and shows through a soft random mask. Networks that train on patchworks learn the group's
mean, colours and textures, and have no single image to memorise.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.data.tensors import batch_size, to_pixels, to_tensor
from fastlife.devices import CPU
from fastlife.types import Array

HANDFUL = 10  # a statistic of fewer images than this says too much about each
MASK_CELLS, MASK_CONTRAST = 4, 3.0
FLIPS_FROM = 0.2  # at this stretch or more, deviations are mirrored and transposed too


@dataclass(frozen=True)
class Blend:
    members: int  # in each patchwork
    stretch: float  # the most that a deviation is turned, stretched and moved, as a share of its size
    layout: bool = True  # whether the mean image is kept, or only the mean colour


SCRAMBLED = Blend(members=6, stretch=0.6, layout=False)  # keeps colours and textures alone


def faithful(images: int) -> Blend:
    """As like a group of this size as they can be, with no patchwork much nearer to its members than to others."""
    return Blend(members=12 if images < 256 else 3, stretch=max(0.06, 35 / images**2))


def varied(images: int, task: int) -> Blend:
    """For an autoencoder, which would otherwise learn the few directions in which a small task's images differ."""
    blend = faithful(images)
    return replace(blend, stretch=max(blend.stretch, min(0.35, 1.5 / math.sqrt(task))))


def _between(limit: float, *shape: int) -> Tensor:
    return limit * (2 * torch.rand(shape) - 1)


def _moved(images: Tensor, stretch: float) -> Tensor:
    n = len(images)
    matrix = torch.eye(2) + _between(stretch, n, 2, 2)
    if stretch >= FLIPS_FROM:
        matrix = matrix * _between(1, n, 1, 2).sign()
        matrix = torch.where(torch.rand(n, 1, 1) < 0.5, matrix, matrix.flip(2))
    grid = F.affine_grid(torch.cat([matrix, _between(1.5 * stretch, n, 2, 1)], 2), list(images.shape), False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _masks(count: int, members: int, size: int) -> Tensor:
    """[count, members, size, size]. Their squares add up to 1, so a patchwork varies as much as an image."""
    coarse = MASK_CONTRAST * torch.randn(count, members, MASK_CELLS, MASK_CELLS)
    return F.interpolate(coarse, size, mode="bicubic").softmax(1).sqrt()


def patchworks(pixels: Array, rows: Array, count: int, blend: Blend) -> Array:
    """`count` patchworks of pixels[rows], as uint8 NHWC."""
    if not count:
        return pixels[:0]
    size = pixels.shape[1]
    mean = to_tensor(pixels[rows[:4096]].mean(0, np.float32, keepdims=True) / 255, CPU)
    if not blend.layout:
        mean = mean.mean((2, 3), keepdim=True)
    result, step = np.empty((count, *pixels.shape[1:]), np.uint8), batch_size(size)
    for start in range(0, count, step):
        n = min(step, count - start)
        images = mean
        for mask in _masks(n, blend.members, size).split(1, 1):
            members = to_tensor(pixels[rows[torch.randint(len(rows), (n,)).numpy()]], CPU)
            images = images + mask * _moved(members - mean, blend.stretch)
        result[start : start + n] = to_pixels(images)
    return result


def clouds(count: int, size: int, channels: int) -> Array:
    """Random pictures that owe nothing to any image. Like photographs, they vary as much at each scale as at the
    next, and more in brightness than in colour."""

    def batch(n: int) -> Array:
        sides = [2**level for level in range(size.bit_length() - 1)]
        field = sum(F.interpolate(torch.randn(n, 1 + channels, side, side), size, mode="bicubic") for side in sides)
        grey, colour = torch.as_tensor(field).split([1, channels], 1)
        contrast, saturation = torch.rand(2, n, 1, 1, 1)
        return to_pixels(((0.2 + contrast) * (grey + 0.6 * saturation * colour)).sigmoid())

    return np.concatenate([batch(len(part)) for part in torch.arange(count).split(batch_size(size))])
