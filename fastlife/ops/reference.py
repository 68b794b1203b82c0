"""The primitives in plain PyTorch: the specification of the C++ and Triton kernels.

Images are NHWC. A convolution joins a big image [n, H, W, C] and a small one [n, h, w, K] through
weights [experts, K, kh, kw, C]. `down` goes from big to small, and `up` is its transpose.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from fastlife_kernels import Epilogue


def _nchw(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.permute(0, 3, 1, 2).to(dtype)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def convolve(
    up: bool, x: Tensor, weight: Tensor, out: Tensor, stride: int, pad: int, epilogue: Epilogue, expert: Tensor | None
) -> None:
    """Fills `out`. Sample i takes the weights and bias of expert[i]."""
    bias, activation, slope, mask = epilogue
    dtype = torch.bfloat16 if out.dtype == torch.bfloat16 else x.dtype
    for e in [0] if expert is None else expert.unique().tolist():
        rows = slice(None) if expert is None else expert == e
        operands = _nchw(x[rows], dtype), _nchw(weight[e], dtype), None if bias is None else bias[e].to(dtype)
        if up:
            extra = [out.shape[i] - ((x.shape[i] - 1) * stride - 2 * pad + weight.shape[i + 1]) for i in (1, 2)]
            y = F.conv_transpose2d(*operands, stride, pad, extra).permute(0, 2, 3, 1)
        else:
            y = F.conv2d(*operands, stride, pad).permute(0, 2, 3, 1)
        if mask is not None:
            y = torch.ops.aten.leaky_relu_backward(y, mask[rows].to(dtype), slope, False)
        else:
            y = F.leaky_relu(y, slope) if activation == "leaky" else getattr(torch, activation)(y)
        out[rows] = y.to(out.dtype)


def weight_gradient(big: Tensor, small: Tensor, kernel: tuple[int, int], stride: int, pad: int) -> Tensor:
    """The gradient of <small, down(big)> for the weights, [1, K, kh, kw, C]."""
    dtype = torch.bfloat16 if small.dtype == torch.bfloat16 else big.dtype
    shape = small.shape[3], big.shape[3], *kernel
    gradient = conv2d_weight(_nchw(big, dtype), shape, _nchw(small, dtype), stride, pad)
    return gradient.permute(0, 2, 3, 1)[None].to(torch.promote_types(dtype, torch.float32))


def column_sums(x: Tensor) -> Tensor:
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def gram(a: Tensor, b: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """(a - shift)^T (b - shift) in float64; b defaults to a."""
    left = a.double() if shift is None else a - shift
    return left.T @ (left if b is None else b.double() if shift is None else b - shift)


def adam(weights: Tensor, moments: Tensor, gradient: Tensor, rates: Tensor, betas: tuple[float, float]) -> None:
    """One Adam update and one update of the running average of the weights.

    The rates hold the step size and epsilon, both with the bias correction in them, and the average's share.
    """
    (live, average), (first, second), (step, epsilon, share) = weights, moments, rates
    first.lerp_(gradient, 1 - betas[0])
    second.lerp_(gradient.square(), 1 - betas[1])
    live.sub_(step * first / (second.sqrt() + epsilon))
    average.lerp_(live, share)
