"""Tensors to and from the C++ module, which checks every shape and index itself."""

import math
from typing import Any

import torch  # first, so that the module finds PyTorch's OpenMP runtime and shares its threads
from torch import Tensor

from . import ACTIVATIONS, Epilogue, Norm, _native


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy(force=True)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Large tensors come from a pool, whose pages are already mapped."""
    if math.prod(shape) < 2**15:
        return like.new_empty(shape, dtype=dtype)
    if dtype == torch.float64:
        return torch.from_numpy(_native.empty((*shape[:-1], 2 * shape[-1])).view("float64"))
    return torch.from_numpy(_native.empty(shape))


def convolve(
    up: bool, x: Tensor, weight: Tensor, out: Tensor, stride: int, pad: int, epilogue: Epilogue, expert: Tensor | None
) -> None:
    arrays = map(_array, (x, weight, out, epilogue.bias, epilogue.skip, epilogue.mask, expert))
    kernel, kind = _native.up if up else _native.down, ACTIVATIONS.index(epilogue.activation)
    kernel(*arrays, stride, pad, kind, epilogue.slope, torch.get_num_threads())


def weight_gradient(big: Tensor, small: Tensor, kernel: tuple[int, int], stride: int, pad: int) -> Tensor:
    out = empty(big, (1, small.shape[3], *kernel, big.shape[3]), big.dtype)
    _native.weight_gradient(_array(big), _array(small), _array(out), stride, pad, torch.get_num_threads())
    return out


def max_pool(x: Tensor, out: Tensor, side: int, stride: int, pad: int) -> None:
    _native.max_pool(_array(x), _array(out), side, stride, pad, torch.get_num_threads())


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    out, statistics = empty(x, x.shape, x.dtype), x.new_empty(len(x), 2, x.shape[2])
    _native.group_norm(*map(_array, (x, weight, bias, statistics, out)), *norm, torch.get_num_threads())
    return out, statistics


def group_norm_backward(
    x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, statistics: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    out, sums = empty(x, x.shape, x.dtype), torch.empty_like(statistics)
    arrays = map(_array, (x, weight, bias, statistics, gradient, out, sums))
    _native.group_norm_backward(*arrays, *norm, torch.get_num_threads())
    return out, sums


def column_sums(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[1])
    _native.column_sums(_array(x), _array(out), torch.get_num_threads())
    return out


def gram(a: Tensor, b: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    out = a.new_empty(a.shape[1], (a if b is None else b).shape[1], dtype=torch.float64)
    _native.gram(_array(a), _array(b), _array(shift), _array(out), torch.get_num_threads())
    return out


def eigenvalues(matrices: Tensor) -> Tensor:
    out = matrices.new_empty(matrices.shape[:2])
    _native.eigenvalues(_array(matrices), _array(out), torch.get_num_threads())
    return out


def adam(weights: Tensor, moments: Tensor, gradient: Tensor, rates: Tensor, betas: tuple[float, float]) -> None:
    _native.adam(_array(weights), _array(moments), _array(gradient), _array(rates), *betas, torch.get_num_threads())
