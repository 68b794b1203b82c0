"""The WGAN-GP critic loss (thesis eq. 5.2), without double backward."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from fastlife.errors import InputError
from fastlife.ops.chain import Chain, chain_for
from fastlife_kernels import Epilogue


def wgan_gp_loss(
    critic: nn.Module,
    real: Tensor,
    fake: Tensor,
    mix: Tensor | None = None,
    weight: float = 10.0,
    backend: str = "auto",
) -> Tensor:
    """mean D(fake) - mean D(real) + weight * mean (|grad D(mixed)| - 1)^2, differentiable for the critic.

    `mix` [N] is the share of `real` in each mixed image, uniform by default. The images are constants.
    """
    return wgan_gp(critic, real, fake, mix, weight, backend)[0]


def wgan_gp(
    critic: nn.Module,
    real: Tensor,
    fake: Tensor,
    mix: Tensor | None = None,
    weight: float = 10.0,
    backend: str = "auto",
    condition: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The critic's loss, and the gradient of mean D(fake) for `fake` where it requires one.

    With `condition` [N, outputs], an image's score is the critic's output projected on its row.
    """
    if real.shape != fake.shape or real.ndim < 2 or not len(real):
        raise InputError(f"real is {list(real.shape)} and fake is {list(fake.shape)}; give two batches of one shape")
    if mix is None:
        mix = torch.rand(len(real), dtype=real.dtype, device=real.device)
    if mix.shape != real.shape[:1]:
        raise InputError(f"mix is {list(mix.shape)}; give one share for each of the {len(real)} images")
    if any(isinstance(layer, _BatchNorm) for layer in critic.modules()):
        raise InputError(
            "the critic has batch norm, which couples the samples whose gradients the penalty treats one by one; "
            "remove it, or use LayerNorm or GroupNorm"
        )
    chain = chain_for(critic, real, backend, closed_form=True)
    real, mix = real.detach(), mix.detach().to(real).view(-1, *[1] * (real.ndim - 1))
    if chain is None:
        return _reference(critic, real, fake, mix, weight, condition)
    with torch.no_grad():
        loss, gradients, fake_gradient = closed_form(chain, real, fake.to(real), mix, weight, condition)
    return _KnownGradients.apply(loss, gradients, *chain.parameters()), fake_gradient if fake.requires_grad else None


def _check_outputs(count: int, condition: Tensor | None) -> None:
    if count != (1 if condition is None else condition.shape[1]):
        raise InputError(f"the critic gives {count} values an image; end it with a layer that gives one score")


def _reference(
    critic: nn.Module, real: Tensor, fake: Tensor, mix: Tensor, weight: float, condition: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    def score(images: Tensor) -> Tensor:
        output = critic(images).reshape(len(images), -1).to(real.dtype)
        _check_outputs(output.shape[1], condition)
        return (output if condition is None else output * condition).sum(1)

    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
        mixed = torch.lerp(fake.detach().to(real), real, mix).requires_grad_()
        (g,) = torch.autograd.grad(score(mixed).sum(), mixed, create_graph=True)
        fake = fake.detach().requires_grad_(fake.requires_grad)
        fake_score = score(fake).mean()
        fake_gradient = torch.autograd.grad(fake_score, fake, retain_graph=True)[0] if fake.requires_grad else None
        loss = fake_score - score(real).mean() + weight * (g.flatten(1).norm(dim=1) - 1).square().mean()
    return loss if differentiable else loss.detach(), fake_gradient


def closed_form(
    chain: Chain, real: Tensor, fake: Tensor, mix: Tensor, weight: float, condition: Tensor | None
) -> tuple[Tensor, list[Tensor | None], Tensor]:
    """The loss, its gradients for the chain's parameters, and that of mean D(fake) for `fake`.

    A piecewise-linear critic's input gradient g is linear in each weight. So the penalty's gradient is an
    ordinary weight gradient, with d penalty / d g pushed through the critic in place of the activations.
    """
    n = len(real)
    _check_outputs(math.prod(chain.plan.output), condition)
    batch = chain.kernels.empty(real, (3, n, *chain.plan.input), real.dtype)
    images = batch.permute(0, 1, 4, 2, 3) if real.ndim == 4 else batch.view(3, *real.shape)
    images[0], images[1] = real, fake
    torch.lerp(images[1], images[0], mix, out=images[2])
    values = chain.forward(batch.flatten(0, 1))

    # Every row's seed is 1 / n, negated for the real ones. The mixed rows' input gradient is then g / n.
    seed = (real.new_full((n, 1), 1 / n) if condition is None else condition / n).repeat(3, 1)
    seed[:n].neg_()
    signals = chain.backward(values, seed)
    fake_gradient, g = chain.input_gradient(signals[0][n:]).chunk(2)
    norm = torch.linalg.vector_norm(g.view(n, -1), dim=1)
    excess = n * norm - 1
    loss = torch.add(
        (values[-1][: 2 * n].flatten() * seed[: 2 * n].flatten()).sum(), excess.square().sum(), alpha=weight / n
    )

    scale = (2 * weight * excess / norm).nan_to_num_(0.0, 0.0, 0.0)  # zero where g is
    tangent = torch.mul(g, scale.view(n, 1, 1, 1), out=batch[2])
    for stage, value in zip(chain.stages[:-1], values[1:], strict=False):
        mixed = value[2 * n :]  # overwritten; `up` accumulates in its output, so it needs the mask apart
        tangent = chain.convolve(
            stage, tangent, mixed, Epilogue(slope=stage.slope, mask=mixed.clone() if stage.up else mixed)
        )
    fake_gradient = fake_gradient.permute(0, 3, 1, 2) if real.ndim == 4 else fake_gradient.view_as(real)
    return loss, chain.weight_gradients(values, signals, bias_rows=2 * n), fake_gradient


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *parameters: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        scaled = iter(torch._foreach_mul([g for g in gradients if g is not None], upstream))
        return None, None, *(None if g is None else next(scaled) for g in gradients)
