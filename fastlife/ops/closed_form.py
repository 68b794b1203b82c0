"""The WGAN-GP loss of a critic that is one chain, with its real, fake and mixed images in one batch."""

from typing import Any

import torch
from torch import Tensor

from fastlife.ops.chain import Chain
from fastlife.ops.derivatives import require_last_derivative
from fastlife_kernels import Epilogue


def wgan_gp(
    chain: Chain, real: Tensor, fake: Tensor, mixed: Tensor, projection: Tensor, weight: float
) -> tuple[Tensor, Tensor | None]:
    """The loss, and the gradient of mean D(fake) for `fake` if it requires one. D is the output on `projection`."""
    with torch.no_grad():
        loss, gradients, fake_gradient = _with_gradients(chain, real, fake, mixed, projection, weight)
    return _KnownGradients.apply(loss, gradients, *chain.operands()), fake_gradient


def _with_gradients(
    chain: Chain, real: Tensor, fake: Tensor, mixed: Tensor, projection: Tensor, weight: float
) -> tuple[Tensor, list[Tensor | None], Tensor | None]:
    """A piecewise-linear critic's input gradient g is linear in each weight. So the penalty's gradient is an
    ordinary weight gradient, with d penalty / d g pushed through the critic in place of the activations.
    """
    n = len(real)
    batch = chain.kernels.empty(real, (3 * n, *chain.plan.input), real.dtype)
    for rows, images in zip(_like(batch, real).chunk(3), (real, fake, mixed), strict=True):
        rows.copy_(images)
    values = chain.forward(batch)

    # Every row's seed is 1 / n, negated for the real ones. The mixed rows' input gradient is then g / n.
    seed = (projection / n).repeat(3, 1)
    seed[:n].neg_()
    signals = chain.backward(values, seed)
    first = n if fake.requires_grad else 2 * n
    input_gradients = chain.input_gradient(batch[first:], signals[0][first:])
    g = input_gradients[-n:]
    norm = torch.linalg.vector_norm(g.view(n, -1), dim=1)
    excess = n * norm - 1
    difference = (values[-1][: 2 * n].flatten() * seed[: 2 * n].flatten()).sum()
    loss = torch.add(difference, excess.square().sum(), alpha=weight / n)

    scale = (2 * weight * excess / norm).nan_to_num_(0.0, 0.0, 0.0)  # zero where g is
    tangent = torch.mul(g, scale.view(n, 1, 1, 1), out=batch[2 * n :])
    for stage, value in zip(chain.stages[:-1], values[1:], strict=False):
        rows = value[2 * n :]  # overwritten; `up` accumulates in its output, so it needs the mask apart
        mask = rows.clone() if stage.up else rows
        tangent = chain.convolve(stage, tangent, rows, Epilogue(slope=stage.slope, mask=mask))
    wanted = [operand is not None and operand.requires_grad for operand in chain.operands()]
    gradients = chain.gradients(values, signals, wanted, bias_rows=2 * n)
    return loss, gradients, _like(input_gradients[:n], real) if fake.requires_grad else None


def _like(nhwc: Tensor, images: Tensor) -> Tensor:
    return nhwc.permute(0, 3, 1, 2) if images.ndim == 4 else nhwc.flatten(1)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *operands: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        require_last_derivative()
        gradients = ctx.saved_tensors
        scaled = iter(torch._foreach_mul([g for g in gradients if g is not None], upstream))
        return None, None, *(None if g is None else next(scaled) for g in gradients)
