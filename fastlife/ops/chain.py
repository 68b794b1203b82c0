"""Running a plan on a backend: forward, backward and weight gradients, each written once over the primitives."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fastlife.ops import backends
from fastlife.ops.plain import NotPlain, Plan, Stage, plan
from fastlife_kernels import Epilogue


class Chain:
    """Hidden values are bfloat16 under CUDA autocast; inputs, results and weight gradients never are."""

    def __init__(self, plan: Plan, backend: str, mixed: bool = False) -> None:
        """With `mixed`, the ordinary convolutions go to PyTorch."""
        self.ordinary = backends.kernels(backends.choose("reference", plan.stages[0].weight) if mixed else backend)
        self.plan, self.stages, self.kernels = plan, plan.stages, backends.kernels(backend)
        weight = plan.stages[0].weight
        self.dtype = weight.dtype
        self.hidden = torch.bfloat16 if weight.is_cuda and torch.is_autocast_enabled("cuda") else self.dtype

    def kernels_for(self, stage: Stage) -> ModuleType:
        return self.ordinary if self.ordinary is not self.kernels and stage.ordinary else self.kernels

    def parameters(self) -> list[Tensor | None]:
        return [p for stage in self.stages for p in (stage.weight, stage.bias)]

    def enter(self, x: Tensor) -> Tensor:
        """The module's input as NHWC memory."""
        return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).contiguous()

    def leave(self, y: Tensor) -> Tensor:
        """NHWC memory as the module's result."""
        if len(self.plan.result) == 3:
            return y.view(len(y), *self.plan.output).permute(0, 3, 1, 2)
        return y.view(len(y), *self.plan.result)

    def convolve(
        self, stage: Stage, x: Tensor, out: Tensor, epilogue: Epilogue, expert: Tensor | None = None
    ) -> Tensor:
        x = x.view(len(x), *stage.input)
        self.kernels_for(stage).convolve(stage.up, x, stage.weight, out, stage.stride, stage.pad, epilogue, expert)
        return out

    def forward(self, x: Tensor, expert: Tensor | None = None, keep: bool = True) -> list[Tensor]:
        """The input and each stage's output, or only the last without `keep`."""
        values = [x]
        for stage in self.stages:
            out = self.kernels.empty(
                x, (len(x), *stage.output), self.dtype if stage is self.stages[-1] else self.hidden
            )
            self.convolve(stage, values[-1], out, Epilogue(stage.bias, stage.activation, stage.slope), expert)
            values = [*values, out] if keep else [out]
        return values

    def adjoint(self, stage: Stage, signal: Tensor, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
        out = self.kernels.empty(signal, (len(signal), *stage.input), dtype)
        signal = signal.view(len(signal), *stage.output)
        self.kernels_for(stage).convolve(
            not stage.up, signal, stage.weight, out, stage.stride, stage.pad, epilogue, None
        )
        return out

    def backward(self, values: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """Each stage's signal: the gradient for its output before the activation."""
        signals = [_through(self.stages[-1], gradient.view_as(values[-1]), values[-1])]
        for i in range(len(self.stages) - 1, 0, -1):
            stage, before, value = self.stages[i], self.stages[i - 1], values[i]
            if before.activation == "leaky":
                epilogue = Epilogue(slope=before.slope, mask=value.view(len(value), *stage.input))
                signal = self.adjoint(stage, signals[0], self.hidden, epilogue)
            else:
                signal = _through(
                    before, self.adjoint(stage, signals[0], self.hidden, Epilogue()).view_as(value), value
                )
            signals.insert(0, signal.view_as(value))
        return signals

    def input_gradient(self, signal: Tensor) -> Tensor:
        """From the first stage's signal, as NHWC."""
        return self.adjoint(self.stages[0], signal, self.dtype, Epilogue()).view(len(signal), *self.plan.input)

    def weight_gradients(
        self, values: Sequence[Tensor], signals: Sequence[Tensor], bias_rows: int | None = None
    ) -> list[Tensor | None]:
        """In the order of `parameters`. Only the first `bias_rows` samples count for the biases."""
        gradients: list[Tensor | None] = []
        for stage, value, signal in zip(self.stages, values, signals, strict=False):
            weight = bias = None
            if stage.weight.requires_grad:
                value = value.view(len(value), *stage.input)
                big, small = (signal, value) if stage.up else (value, signal)
                weight = self.kernels_for(stage).weight_gradient(
                    big, small, stage.weight.shape[2:4], stage.stride, stage.pad
                )
            if stage.bias is not None and stage.bias.requires_grad:
                bias = self.kernels.column_sums(signal[:bias_rows].view(-1, stage.output[2]))[None]
            gradients += [weight, bias]
        return gradients


def _through(stage: Stage, gradient: Tensor, value: Tensor) -> Tensor:
    """A gradient for the stage's output, taken back through its activation."""
    if stage.activation == "leaky":
        return gradient if stage.linear else torch.where(value > 0, gradient, gradient * stage.slope)
    return getattr(torch.ops.aten, f"{stage.activation}_backward")(gradient, value)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, x: Tensor, *parameters: Tensor | None) -> Tensor:
        ctx.chain, values = chain, chain.forward(x)
        ctx.save_for_backward(*values)
        return values[-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        chain, values = ctx.chain, ctx.saved_tensors
        signals = chain.backward(values, gradient.contiguous())
        x_gradient = chain.input_gradient(signals[0]).view_as(values[0]) if ctx.needs_input_grad[1] else None
        return None, x_gradient, *chain.weight_gradients(values, signals)


def chain_for(module: nn.Module, x: Tensor, backend: str, closed_form: bool = False) -> Chain | None:
    """`module` on a backend, or None where it has to run as it is. `closed_form` asks for the penalty's chain."""
    found, obstacle = None, None
    if backend != "reference":
        try:
            found = plan(module, x)
            if closed_form and any(stage.activation != "leaky" for stage in found.stages):
                raise NotPlain("the critic is not piecewise linear")
        except NotPlain as reason:
            found, obstacle = None, str(reason)
    mixed = found is not None and backend == "auto" and found.favours_pytorch(len(x))
    name = backends.choose("reference" if mixed and not closed_form else backend, x, obstacle=obstacle)
    return None if found is None or name == "reference" else Chain(found, name, mixed)


def forward(module: nn.Module, x: Tensor, backend: str = "auto") -> Tensor:
    """`module(x)` on the kernels, differentiable once. Images come back in channels-last memory."""
    chain = chain_for(module, x, backend)
    if chain is None:
        return module(x).to(x.dtype)
    if torch.is_grad_enabled():
        return chain.leave(_Run.apply(chain, chain.enter(x), *chain.parameters()))
    return chain.leave(chain.forward(chain.enter(x), keep=False)[-1])
