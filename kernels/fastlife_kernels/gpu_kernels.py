"""The Triton kernels. Layer shapes are compile-time constants; the batch size is not.

Names follow csrc/api.h: a big image [n, H, W, C], a small one [n, h, w, K], weights [experts, K, KH, KW, C].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _dot(a: tensor, b: tensor, total: tensor, HALF: constexpr) -> tensor:
    if HALF:
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3")  # float32's accuracy on tensor cores
    return total


@triton.jit(do_not_specialize=["n"])
def convolve(
    x: tensor, weight: tensor, out: tensor, bias: tensor, skip: tensor, mask: tensor, expert: tensor, n: tensor,
    slope: tensor, UP: constexpr, IN_H: constexpr, IN_W: constexpr, IN_C: constexpr,
    OUT_H: constexpr, OUT_W: constexpr, OUT_C: constexpr,
    KH: constexpr, KW: constexpr, STRIDE: constexpr, PAD: constexpr, ACTIVATION: constexpr, HALF: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Output pixels by output channels. `up` takes one phase of the output at a time, with the taps that reach it."""
    STEP: constexpr = STRIDE if UP else 1
    GRID_W: constexpr = (OUT_W + STEP - 1) // STEP
    PIXELS: constexpr = (OUT_H + STEP - 1) // STEP * GRID_W
    TAPS_W: constexpr = (KW + STEP - 1) // STEP
    TERMS: constexpr = (KH + STEP - 1) // STEP * TAPS_W * IN_C
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    phase_y, phase_x = tl.program_id(2) // STEP, tl.program_id(2) % STEP
    # Experts need no sorting, and so no host synchronisation.
    if expert is None:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        sample, pixel, live, owner = row // PIXELS, row % PIXELS, row < n * PIXELS, 0
    elif OUT_H * OUT_W == 1 and STEP == 1:  # a linear layer: each expert takes its own rows of a block
        sample, owner = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
        pixel, phase_y, live = 0 * sample, 0 * phase_y, tl.load(expert + sample, sample < n, -1) == owner
        if tl.max(live.to(tl.int32)) == 0:
            return
    else:  # a block holds one sample
        BLOCKS: constexpr = (PIXELS + ROWS - 1) // ROWS
        pixel = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)
        sample, live = tl.program_id(0) // BLOCKS + 0 * pixel, pixel < PIXELS
        owner = tl.load(expert + tl.program_id(0) // BLOCKS)
    weight += owner * (IN_C * KH * KW * OUT_C)
    u, v = pixel // GRID_W, pixel % GRID_W

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, TERMS, DEPTH):
        term = start + tl.arange(0, DEPTH)
        a, b, channel, real = term // IN_C // TAPS_W, term // IN_C % TAPS_W, term % IN_C, term < TERMS
        if UP:
            i, j = (phase_y + PAD) % STRIDE + STRIDE * a, (phase_x + PAD) % STRIDE + STRIDE * b
            if KH % STRIDE != 0 or KW % STRIDE != 0:
                real = real & (i < KH) & (j < KW)
            in_y = (u + (phase_y + PAD) // STRIDE)[:, None] - a[None, :]
            in_x = (v + (phase_x + PAD) // STRIDE)[:, None] - b[None, :]
            at = (((channel * KH + i) * KW + j) * OUT_C)[:, None] + column[None, :]
        else:
            in_y, in_x = (u * STRIDE - PAD)[:, None] + a[None, :], (v * STRIDE - PAD)[:, None] + b[None, :]
            at = term[:, None] + column[None, :] * TERMS
        inside = live[:, None] & real[None, :] & (in_y >= 0) & (in_y < IN_H) & (in_x >= 0) & (in_x < IN_W)
        patch = tl.load(x + ((sample[:, None] * IN_H + in_y) * IN_W + in_x) * IN_C + channel[None, :], inside, 0.0)
        total = _dot(patch, tl.load(weight + at, real[:, None] & (column < OUT_C)[None, :], 0.0), total, HALF)

    out_y, out_x = u * STEP + phase_y, v * STEP + phase_x
    place = (((sample * OUT_H + out_y) * OUT_W + out_x) * OUT_C)[:, None] + column[None, :]
    keep = (live & (out_y < OUT_H) & (out_x < OUT_W))[:, None] & (column < OUT_C)[None, :]
    if bias is not None:
        total += tl.load(bias + owner * OUT_C + column, column < OUT_C, 0.0)[None, :]
    if skip is not None:
        total += tl.load(skip + place, keep, 0.0)
    if mask is not None:
        total = tl.where(tl.load(mask + place, keep, 0.0) > 0, total, total * slope)
    elif ACTIVATION == 0:
        total = tl.where(total > 0, total, total * slope)
    elif ACTIVATION == 1:
        total = tl.sigmoid(total)
    else:
        total = 2 * tl.sigmoid(2 * total) - 1
    tl.store(out + place, total, keep)


@triton.jit(do_not_specialize=["rows", "share"])
def weight_gradient(
    big: tensor, small: tensor, out: tensor, rows: tensor, share: tensor,
    H: constexpr, W: constexpr, C: constexpr, SMALL_H: constexpr, SMALL_W: constexpr, K: constexpr,
    KH: constexpr, KW: constexpr, STRIDE: constexpr, PAD: constexpr, HALF: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Filters by taps, over one share of the pixels. Each share has its own output, as atomics would not repeat."""
    TERMS: constexpr = KH * KW * C
    k = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    term = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    i, j, channel = term // C // KW, term // C % KW, term % C
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(share):
        row = (tl.program_id(2) * share + step) * DEPTH + tl.arange(0, DEPTH)
        y = (row // SMALL_W % SMALL_H * STRIDE - PAD)[:, None] + i[None, :]
        x = (row % SMALL_W * STRIDE - PAD)[:, None] + j[None, :]
        inside = (row < rows)[:, None] & (term < TERMS)[None, :] & (y >= 0) & (y < H) & (x >= 0) & (x < W)
        at = (((row // (SMALL_H * SMALL_W))[:, None] * H + y) * W + x) * C + channel[None, :]
        signal = tl.load(small + row[None, :] * K + k[:, None], (row < rows)[None, :] & (k < K)[:, None], 0.0)
        total = _dot(signal, tl.load(big + at, inside, 0.0), total, HALF)
    place = (tl.program_id(2) * K + k[:, None]) * TERMS + term[None, :]
    tl.store(out + place, total, (k < K)[:, None] & (term < TERMS)[None, :])


@triton.jit
def max_pool(
    x: tensor, out: tensor, size: tensor, H: constexpr, W: constexpr, C: constexpr, OUT_H: constexpr, OUT_W: constexpr,
    SIDE: constexpr, STRIDE: constexpr, PAD: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample, top, left = (
        at // C // OUT_W // OUT_H,
        at // C // OUT_W % OUT_H * STRIDE - PAD,
        at // C % OUT_W * STRIDE - PAD,
    )
    largest = tl.full((BLOCK,), float("-inf"), tl.float32)
    for tap in range(SIDE * SIDE):
        i, j = top + tap // SIDE, left + tap % SIDE
        inside = (at < size) & (i >= 0) & (i < H) & (j >= 0) & (j < W)
        value = tl.load(x + ((sample * H + i) * W + j) * C + at % C, inside, float("-inf"))
        largest = tl.where((value > largest) | (value != value), value, largest)
    tl.store(out + at, largest, at < size)


@triton.jit
def _block(start: tensor, channel: tensor, real: tensor, PIXELS: constexpr, C: constexpr, ROWS: constexpr) -> tensor:
    """The places of some pixels of this program's sample, and which of them exist."""
    pixel = start + tl.arange(0, ROWS)[:, None]
    return (tl.program_id(0) * PIXELS + pixel) * C + channel, (pixel < PIXELS) & real


@triton.jit
def group_norm(
    x: tensor, weight: tensor, bias: tensor, statistics: tensor, out: tensor, epsilon: tensor, slope: tensor,
    PIXELS: constexpr, C: constexpr, SIZE: constexpr, SILU: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program takes one group, of SIZE channels, of one sample."""
    column = tl.arange(0, COLUMNS)[None, :]
    channel, real = tl.program_id(1) * SIZE + column, column < SIZE
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, PIXELS, ROWS):
        place, live = _block(start, channel, real, PIXELS, C, ROWS)
        total += tl.load(x + place, live, 0.0)
    mean = tl.sum(total) / (PIXELS * SIZE)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, PIXELS, ROWS):
        place, live = _block(start, channel, real, PIXELS, C, ROWS)
        centred = tl.where(live, tl.load(x + place, live, 0.0) - mean, 0.0)
        total += centred * centred
    reciprocal = 1 / tl.sqrt(tl.sum(total) / (PIXELS * SIZE) + epsilon)
    tl.store(statistics + 2 * tl.program_id(0) * C + channel, mean, real)
    tl.store(statistics + (2 * tl.program_id(0) + 1) * C + channel, reciprocal, real)
    scale, shift = reciprocal * tl.load(weight + channel, real, 0.0), tl.load(bias + channel, real, 0.0)
    for start in range(0, PIXELS, ROWS):
        place, live = _block(start, channel, real, PIXELS, C, ROWS)
        z = (tl.load(x + place, live, 0.0) - mean) * scale + shift
        tl.store(out + place, z * tl.sigmoid(z) if SILU else tl.where(z > 0, z, z * slope), live)


@triton.jit
def _through_activation(gradient: tensor, z: tensor, slope: tensor, SILU: constexpr) -> tensor:
    gate = tl.sigmoid(z)
    return gradient * (gate * (1 + z * (1 - gate)) if SILU else tl.where(z > 0, 1.0, slope))


@triton.jit
def group_norm_backward(
    x: tensor, weight: tensor, bias: tensor, statistics: tensor, gradient: tensor, out: tensor, sums: tensor,
    epsilon: tensor, slope: tensor,
    PIXELS: constexpr, C: constexpr, SIZE: constexpr, SILU: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    channel, real = tl.program_id(1) * SIZE + column, column < SIZE
    own = 2 * tl.program_id(0) * C + channel
    mean, reciprocal = tl.load(statistics + own, real, 0.0), tl.load(statistics + own + C, real, 0.0)
    scale, shift = tl.load(weight + channel, real, 0.0), tl.load(bias + channel, real, 0.0)
    along, level = tl.zeros((1, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, PIXELS, ROWS):
        place, live = _block(start, channel, real, PIXELS, C, ROWS)
        normalised = tl.where(live, tl.load(x + place, live, 0.0) - mean, 0.0) * reciprocal
        g = _through_activation(tl.load(gradient + place, live, 0.0), normalised * scale + shift, slope, SILU)
        along += tl.sum(g * normalised, 0, keep_dims=True)
        level += tl.sum(g, 0, keep_dims=True)
    tl.store(sums + own, along, real)
    tl.store(sums + own + C, level, real)
    mean_along, mean_level = tl.sum(along * scale) / (PIXELS * SIZE), tl.sum(level * scale) / (PIXELS * SIZE)
    for start in range(0, PIXELS, ROWS):
        place, live = _block(start, channel, real, PIXELS, C, ROWS)
        normalised = tl.where(live, tl.load(x + place, live, 0.0) - mean, 0.0) * reciprocal
        g = _through_activation(tl.load(gradient + place, live, 0.0), normalised * scale + shift, slope, SILU)
        tl.store(out + place, (g * scale - mean_level - normalised * mean_along) * reciprocal, live)


@triton.jit(do_not_specialize=["rows", "share"])
def column_sums(
    x: tensor, out: tensor, rows: tensor, share: tensor, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(share):
        row = (tl.program_id(1) * share + step) * ROWS + tl.arange(0, ROWS)
        total += tl.load(x + row[:, None] * WIDTH + column[None, :], (row < rows)[:, None] & (column < WIDTH), 0.0)
    tl.store(out + tl.program_id(1) * WIDTH + column, tl.sum(total, 0), column < WIDTH)


@triton.jit
def gram(
    a: tensor, b: tensor, shift: tensor, out: tensor, rows: tensor, m: tensor, n: tensor,
    a_row: tensor, a_column: tensor, b_row: tensor, b_column: tensor,
    SYMMETRIC: constexpr, BLOCK: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """(a - shift)^T (b - shift) in float64. A symmetric product computes one triangle and mirrors it."""
    p, q = tl.program_id(0), tl.program_id(1)
    if SYMMETRIC:  # the grid is the triangle's blocks, row by row
        index = p
        p = ((tl.sqrt(8.0 * index + 4.0) - 1.0) / 2.0).to(tl.int32)
        q = index - p * (p + 1) // 2
    i, j, row = p * BLOCK + tl.arange(0, BLOCK), q * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    a += i[:, None] * a_column + row[None, :] * a_row
    b += j[None, :] * b_column + row[:, None] * b_row
    if shift is not None:
        shift_i, shift_j = tl.load(shift + i, i < m, 0.0), tl.load(shift + j, j < n, 0.0)
    total = tl.zeros((BLOCK, BLOCK), tl.float64)
    for start in range(0, rows, DEPTH):
        live = start + row < rows
        left = tl.load(a, live[None, :] & (i < m)[:, None], 0.0).to(tl.float64)
        right = tl.load(b, live[:, None] & (j < n)[None, :], 0.0).to(tl.float64)
        if shift is not None:
            left, right = tl.where(live[None, :], left - shift_i[:, None], 0.0), right - shift_j[None, :]
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=tl.float64)
        a += DEPTH * a_row
        b += DEPTH * b_row
    keep = (i < m)[:, None] & (j < n)[None, :]
    tl.store(out + i[:, None] * n + j[None, :], total, keep)
    if SYMMETRIC and p != q:
        tl.store(out + j[None, :] * n + i[:, None], total, keep)


@triton.jit
def adam(
    weights: tensor, average: tensor, first: tensor, second: tensor, gradient: tensor, rates: tensor, size: tensor,
    BETA1: constexpr, BETA2: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    g = tl.load(gradient + at, live)
    m = BETA1 * tl.load(first + at, live) + (1 - BETA1) * g
    v = BETA2 * tl.load(second + at, live) + (1 - BETA2) * g * g
    w = tl.load(weights + at, live) - tl.load(rates) * m / (tl.sqrt(v) + tl.load(rates + 1))
    mean = tl.load(average + at, live)
    tl.store(first + at, m, live)
    tl.store(second + at, v, live)
    tl.store(weights + at, w, live)
    tl.store(average + at, mean + tl.load(rates + 2) * (w - mean), live)
