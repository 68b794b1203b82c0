"""The primitives in plain PyTorch: the specification of the C++ and Triton kernels.

Images are NHWC. A convolution joins a big image [n, H, W, C] and a small one [n, h, w, K] through
weights [experts, K, kh, kw, C]. `down` goes from big to small, and `up` is its transpose.
Here alone, the weights may have fewer channels than the big image, which makes a grouped convolution.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from fastlife_kernels import Epilogue, Norm


def _nchw(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.permute(0, 3, 1, 2).to(dtype)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def convolve(
    up: bool, x: Tensor, weight: Tensor, out: Tensor, stride: int, pad: int, epilogue: Epilogue, expert: Tensor | None
) -> None:
    """Fills `out`. Sample i takes the weights and bias of expert[i]."""
    bias, activation, slope, mask, skip = epilogue
    groups = (out if up else x).shape[3] // weight.shape[4]
    dtype = torch.bfloat16 if out.dtype == torch.bfloat16 else x.dtype
    for e in [0] if expert is None else expert.unique().tolist():
        rows = slice(None) if expert is None else expert == e
        operands = _nchw(x[rows], dtype), _nchw(weight[e], dtype), None if bias is None else bias[e].to(dtype)
        if up:
            extra = [out.shape[i] - ((x.shape[i] - 1) * stride - 2 * pad + weight.shape[i + 1]) for i in (1, 2)]
            y = F.conv_transpose2d(*operands, stride, pad, extra, groups).permute(0, 2, 3, 1)
        else:
            y = F.conv2d(*operands, stride, pad, groups=groups).permute(0, 2, 3, 1)
        if skip is not None:
            y = y + skip[rows]
        if mask is not None:
            y = torch.ops.aten.leaky_relu_backward(y, mask[rows].to(dtype), slope, False)
        else:
            y = F.leaky_relu(y, slope) if activation == "leaky" else getattr(torch, activation)(y)
        out[rows] = y.to(out.dtype)


def weight_gradient(
    big: Tensor, small: Tensor, kernel: tuple[int, int], stride: int, pad: int, groups: int = 1
) -> Tensor:
    """The gradient of <small, down(big)> for the weights, [1, K, kh, kw, C]."""
    dtype = torch.bfloat16 if small.dtype == torch.bfloat16 else big.dtype
    shape = small.shape[3], big.shape[3] // groups, *kernel
    gradient = conv2d_weight(_nchw(big, dtype), shape, _nchw(small, dtype), stride, pad, groups=groups)
    return gradient.permute(0, 2, 3, 1)[None].to(torch.promote_types(dtype, torch.float32))


def max_pool(x: Tensor, out: Tensor, side: int, stride: int, pad: int) -> None:
    out.copy_(F.max_pool2d(x.permute(0, 3, 1, 2), side, stride, pad).permute(0, 2, 3, 1))


def _activated_norm(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm) -> Tensor:
    """The weight and the bias may have a row for each sample."""
    z = F.group_norm(x.transpose(1, 2), norm.groups, eps=norm.epsilon).transpose(1, 2) * weight + bias
    return F.silu(z) if norm.silu else F.leaky_relu(z, norm.slope)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Of x [n, pixels, C]. Also gives [n, 2, C] the mean and reciprocal deviation of each channel's group."""
    variance, mean = torch.var_mean(x.unflatten(2, (norm.groups, -1)), (1, 3), correction=0)
    statistics = torch.stack([mean, (variance + norm.epsilon).rsqrt()], 1)
    return _activated_norm(x, weight, bias, norm), statistics.repeat_interleave(x.shape[2] // norm.groups, 2)


def group_norm_backward(
    x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, statistics: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient for x, and [n, 2, C] each sample's gradients for the weight and for the bias."""
    rows = (values.expand(len(x), 1, -1) for values in (weight, bias))
    x_gradient, *sums = torch.func.vjp(functools.partial(_activated_norm, norm=norm), x, *rows)[1](gradient)
    return x_gradient, torch.cat(sums, 1)


def column_sums(x: Tensor) -> Tensor:
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def gram(a: Tensor, b: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """(a - shift)^T (b - shift) in float64; b defaults to a."""
    left = a.double() if shift is None else a - shift
    return left.T @ (left if b is None else b.double() if shift is None else b - shift)


def eigenvalues(matrices: Tensor) -> Tensor:
    """Of symmetric float64 matrices [count, n, n], in ascending order."""
    return torch.linalg.eigvalsh(matrices)


def adam(weights: Tensor, moments: Tensor, gradient: Tensor, rates: Tensor, betas: tuple[float, float]) -> None:
    """One Adam update and one update of the running average of the weights.

    The rates hold the step size and epsilon, both with the bias correction in them, and the average's share.
    """
    (live, average), (first, second), (step, epsilon, share) = weights, moments, rates
    first.lerp_(gradient, 1 - betas[0])
    second.lerp_(gradient.square(), 1 - betas[1])
    live.sub_(step * first / (second.sqrt() + epsilon))
    average.lerp_(live, share)
