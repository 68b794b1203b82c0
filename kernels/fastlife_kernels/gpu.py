"""Launching the Triton kernels. Block sizes follow from the shapes, so nothing is tuned at run time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import ACTIVATIONS, Epilogue, Norm, gpu_kernels

PROGRAMS = 256  # about two for each multiprocessor of a large GPU
MAX_ELEMENTS = 2**31 - 2**20  # offsets are 32-bit


def _blocks(total: int, size: int) -> int:
    return -(-total // size)


def _fit(extent: int, largest: int, smallest: int = 16) -> int:
    """The smallest power of two in the range that covers `extent`."""
    return max(smallest, min(largest, 1 << (extent - 1).bit_length()))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    """Every launch goes through here, so tests can compile what training would run."""
    if any(isinstance(a, Tensor) and a.numel() > MAX_ELEMENTS for a in arguments):
        raise ValueError("a tensor has over 2**31 elements; use smaller batches")
    with torch.cuda.device(arguments[0].get_device()):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


def _half(*tensors: Tensor) -> bool:
    return any(t.dtype == torch.bfloat16 for t in tensors)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def convolve(
    up: bool, x: Tensor, weight: Tensor, out: Tensor, stride: int, pad: int, epilogue: Epilogue, expert: Tensor | None
) -> None:
    n, height, width, channels = out.shape
    step, half = stride if up else 1, _half(x, out)
    pixels = _blocks(height, step) * _blocks(width, step)
    terms = _blocks(weight.shape[2], step) * _blocks(weight.shape[3], step) * x.shape[3]
    by_sample = expert is not None and (height, width, step) != (1, 1, 1)
    rows, columns = _fit(pixels if by_sample else n * pixels, 128), _fit(channels, 64)

    def grid() -> tuple[int, int, int]:
        down = n * _blocks(pixels, rows) if by_sample else _blocks(n * pixels, rows)
        return down, _blocks(channels, columns), step * step * (1 if by_sample else len(weight))

    while (blocks := grid())[0] * blocks[1] * blocks[2] < PROGRAMS // 2 and rows * columns > 16 * 16:
        rows, columns = (rows // 2, columns) if rows > 2 * columns or columns == 16 else (rows, columns // 2)
    depth = _fit(terms, (128 if rows + columns <= 96 else 64) // (1 if half else 2))
    launch(
        gpu_kernels.convolve, blocks, x, weight, out, epilogue.bias, epilogue.skip, epilogue.mask, expert, n,
        epilogue.slope, up, *x.shape[1:], height, width, channels, *weight.shape[2:4], stride, pad,
        ACTIVATIONS.index(epilogue.activation), half, rows, columns, depth, num_stages=3,
    )  # fmt: skip


def _summed(like: Tensor, size: int, steps: int, parts: int, fill: Callable[[Tensor, int, int], None]) -> Tensor:
    """A sum of `steps` terms, cut into about `parts` shares that fill(partial sums, shares, steps a share) computes."""
    share = max(1, _blocks(steps, max(1, parts)))
    partial = like.new_empty(max(1, _blocks(steps, share)), size, dtype=torch.float32)
    fill(partial, len(partial), share)
    return partial[0] if len(partial) == 1 else column_sums(partial)


def weight_gradient(big: Tensor, small: Tensor, kernel: tuple[int, int], stride: int, pad: int) -> Tensor:
    filters, terms, half = small.shape[3], kernel[0] * kernel[1] * big.shape[3], _half(big, small)
    pixels, rows, columns, depth = small.numel() // filters, _fit(filters, 64), _fit(terms, 64), 64 if half else 32
    grid, steps = (_blocks(filters, rows), _blocks(terms, columns)), _blocks(pixels, depth)

    def fill(partial: Tensor, parts: int, share: int) -> None:
        launch(
            gpu_kernels.weight_gradient, (*grid, parts), big, small, partial, pixels, share,
            *big.shape[1:], *small.shape[1:], *kernel, stride, pad, half, rows, columns, depth, num_stages=3,
        )  # fmt: skip

    total = _summed(big, filters * terms, steps, min(PROGRAMS // (grid[0] * grid[1]), steps // 4), fill)
    return total.view(1, filters, *kernel, big.shape[3])


def max_pool(x: Tensor, out: Tensor, side: int, stride: int, pad: int) -> None:
    block = 1024
    geometry = *x.shape[1:], *out.shape[1:3], side, stride, pad
    launch(gpu_kernels.max_pool, (_blocks(out.numel(), block),), x, out, out.numel(), *geometry, block)


def _by_group(kernel: Any, x: Tensor, norm: Norm, *tensors: Tensor) -> None:
    n, pixels, channels = x.shape
    size = channels // norm.groups
    columns = 1 << (size - 1).bit_length()
    rows = _fit(pixels, max(1, 2048 // columns), smallest=1)
    shape = pixels, channels, size, norm.silu, rows, columns
    launch(kernel, (n, norm.groups), x, *tensors, norm.epsilon, norm.slope, *shape)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    out, statistics = torch.empty_like(x), weight.new_empty(len(x), 2, x.shape[2])
    _by_group(gpu_kernels.group_norm, x, norm, weight, bias, statistics, out)
    return out, statistics


def group_norm_backward(
    x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, statistics: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    out, sums = torch.empty_like(x), torch.empty_like(statistics)
    _by_group(gpu_kernels.group_norm_backward, x, norm, weight, bias, statistics, gradient, out, sums)
    return out, sums


def column_sums(x: Tensor) -> Tensor:
    length, width = x.shape
    columns = _fit(width, 32 if length > 32 else 256, smallest=2)
    rows = 4096 // columns
    steps, across = _blocks(length, rows), _blocks(width, columns)

    def fill(partial: Tensor, parts: int, share: int) -> None:
        launch(gpu_kernels.column_sums, (across, parts), x, partial, length, share, width, rows, columns)

    return _summed(x, width, steps, min(PROGRAMS // across, steps // 4), fill)


def gram(a: Tensor, b: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    right, block = a if b is None else b, 64
    out = a.new_empty(a.shape[1], right.shape[1], dtype=torch.float64)
    down, across = _blocks(a.shape[1], block), _blocks(right.shape[1], block)
    launch(
        gpu_kernels.gram, (down * (down + 1) // 2, 1) if b is None else (down, across), a, right, shift, out,
        len(a), *out.shape, *a.stride(), *right.stride(), b is None, block, 16, num_stages=3,
    )  # fmt: skip
    return out


def eigenvalues(matrices: Tensor) -> Tensor:
    """The reduction is a long series of small steps, which is work for cuSOLVER."""
    return torch.linalg.eigvalsh(matrices)


def adam(weights: Tensor, moments: Tensor, gradient: Tensor, rates: Tensor, betas: tuple[float, float]) -> None:
    size, block = len(gradient), 1024
    launch(gpu_kernels.adam, (_blocks(size, block),), *weights, *moments, gradient, rates, size, *betas, block)
