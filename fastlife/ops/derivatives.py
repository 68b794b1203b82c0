"""The kernels as functions that autograd can differentiate.

A piecewise-linear function's input gradient does not depend on the input, and is linear in each weight. So it can be
differentiated again by one more forward pass and ordinary weight gradients, which is all that a penalty needs.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastlife.errors import InputError
from fastlife.ops import layers
from fastlife.ops.chain import Chain
from fastlife.ops.plain import to_nhwc
from fastlife_kernels import Norm

Gradients = tuple[Tensor | None, ...]


def require_last_derivative() -> None:
    """For a backward pass that cannot be differentiated. Autograd would take its result for a constant, in silence."""
    if torch.is_grad_enabled():
        raise InputError(
            "the kernels' gradients cannot be differentiated, so create_graph=True needs backend='reference'; "
            "for a gradient penalty, use ops.wgan_gp_loss or ops.r1_penalty"
        )


def _wanted(ctx: Any) -> list[bool]:
    """Whether this backward pass will use each operand's gradient. `needs_input_grad` says only that some pass may."""
    edges = iter(ctx.next_functions[1:])
    nodes = [None if operand is None else next(edges)[0] for operand in ctx.chain.operands()]
    return [node is not None and torch._C._will_engine_execute_node(node) for node in nodes]


def _values(ctx: Any) -> tuple[Tensor, ...]:
    """Each stage's input and the last one's output."""
    return ctx.saved_tensors[: len(ctx.chain.stages) + 1]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, x: Tensor, *operands: Tensor | None) -> Tensor:
        *inputs, output = chain.forward(x)
        last = chain.stages[-1]
        # A module may change an output in place wherever PyTorch would not have kept it.
        kept = None if last.linear else output.clone() if last.activation == "leaky" and last.slope else output
        ctx.chain = chain
        ctx.save_for_backward(*inputs, kept, *operands[::3])  # the weights, so that autograd notices a change to them
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        require_last_derivative()
        chain, values = ctx.chain, _values(ctx)
        signals = chain.backward(values, gradient.contiguous())
        x_gradient = chain.input_gradient(values[0], signals[0]) if ctx.needs_input_grad[1] else None
        return None, x_gradient, *chain.gradients(values, signals, _wanted(ctx))


class _RunTwice(_Run):
    """Its gradients for the input and the skip links can be differentiated again."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        if not torch.is_grad_enabled() or any(_wanted(ctx)[::3]):
            return _Run.backward(ctx, gradient)
        stages = ctx.chain.stages
        x_gradient, *skips = _Backward.apply(ctx.chain, _values(ctx), gradient, *(s.weight for s in stages))
        return None, x_gradient, *(own for skip in skips for own in (None, None, skip))


class _Backward(torch.autograd.Function):
    """From a chain's output gradient and its weights to the gradients for its input and each stage's skip link."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, values: tuple[Tensor, ...], gradient: Tensor, *weights: Tensor) -> Gradients:
        signals = chain.backward(values, gradient.contiguous())
        ctx.chain = chain
        ctx.save_for_backward(*(None if own is None else own.detach() for own in (*values, *signals)))
        skips = (None if stage.skip is None else own for stage, own in zip(chain.stages, signals, strict=True))
        return chain.input_gradient(values[0], signals[0]), *skips

    @staticmethod
    def backward(ctx: Any, tangent: Tensor, *skips: Tensor | None) -> Gradients:
        require_last_derivative()
        chain, count = ctx.chain, len(skips)
        values, signals = ctx.saved_tensors[: count + 1], ctx.saved_tensors[count + 1 :]
        tangents = chain.tangents(values, tangent.contiguous(), [s if s is None else s.contiguous() for s in skips])
        wanted = [own for weight in ctx.needs_input_grad[3:] for own in (weight, False, False)]
        return None, None, tangents[-1], *chain.gradients(tangents, signals, wanted)[::3]


def run_chain(chain: Chain, x: Tensor, twice: bool) -> Tensor:
    if torch.is_grad_enabled():
        return chain.leave((_RunTwice if twice else _Run).apply(chain, to_nhwc(x), *chain.operands()))
    return chain.leave(chain.forward(to_nhwc(x), keep=False)[-1])


class _PiecewiseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = function(ctx.x)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return None, *torch.autograd.grad(ctx.y, ctx.x, gradient, True, torch.is_grad_enabled())


def piecewise_linear(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`. PyTorch's own double backward would send a gradient of zeros through all the layers before it."""
    return _PiecewiseLinear.apply(function, x)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, norm: Norm, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out, statistics = kernels.group_norm(x, weight, bias, norm)
        ctx.kernels, ctx.norm = kernels, norm
        ctx.save_for_backward(x, weight, bias, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        require_last_derivative()
        *operands, statistics = ctx.saved_tensors
        x_gradient, sums = ctx.kernels.group_norm_backward(*operands, ctx.norm, statistics, gradient.contiguous())
        return None, None, x_gradient, *sums.sum(0)


def group_norm(kernels: ModuleType, x: Tensor, layer: layers.GroupNorm, activation: layers.Activation) -> Tensor:
    n, channels, height, width = x.shape
    weight = x.new_ones(channels) if layer.weight is None else layer.weight.contiguous()
    bias = x.new_zeros(channels) if layer.bias is None else layer.bias.contiguous()
    norm = Norm(layer.groups, layer.epsilon, activation.name == "silu", activation.slope)
    out = _GroupNorm.apply(kernels, norm, to_nhwc(x).view(n, -1, channels), weight, bias)
    return out.view(n, height, width, channels).permute(0, 3, 1, 2)
