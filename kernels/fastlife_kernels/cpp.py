"""Tensors to and from the C++ module, which checks every shape and index itself."""

import math
from typing import Any

import torch  # first, so that the module finds PyTorch's OpenMP runtime and shares its threads
from torch import Tensor

from . import ACTIVATIONS, Epilogue, _native


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy(force=True)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Large tensors come from a pool, whose pages are already mapped."""
    return torch.from_numpy(_native.empty(shape)) if math.prod(shape) >= 2**15 else like.new_empty(shape, dtype=dtype)


def convolve(
    up: bool, x: Tensor, weight: Tensor, out: Tensor, stride: int, pad: int, epilogue: Epilogue, expert: Tensor | None
) -> None:
    bias, activation, slope, mask = epilogue
    x_, weight_, out_, bias_, mask_, expert_ = map(_array, (x, weight, out, bias, mask, expert))
    kernel, kind = _native.up if up else _native.down, ACTIVATIONS.index(activation)
    kernel(x_, weight_, out_, bias_, mask_, expert_, stride, pad, kind, slope, torch.get_num_threads())


def weight_gradient(big: Tensor, small: Tensor, kernel: tuple[int, int], stride: int, pad: int) -> Tensor:
    out = empty(big, (1, small.shape[3], *kernel, big.shape[3]), big.dtype)
    _native.weight_gradient(_array(big), _array(small), _array(out), stride, pad, torch.get_num_threads())
    return out


def column_sums(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[1])
    _native.column_sums(_array(x), _array(out), torch.get_num_threads())
    return out


def gram(a: Tensor, b: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    out = a.new_empty(a.shape[1], (a if b is None else b).shape[1], dtype=torch.float64)
    _native.gram(_array(a), _array(b), _array(shift), _array(out), torch.get_num_threads())
    return out


def adam(weights: Tensor, moments: Tensor, gradient: Tensor, rates: Tensor, betas: tuple[float, float]) -> None:
    _native.adam(_array(weights), _array(moments), _array(gradient), _array(rates), *betas, torch.get_num_threads())
