"""Running a plan on a backend: each pass over its stages, written once over the primitives."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastlife.ops import backends, reference
from fastlife.ops.plain import Plan, Stage
from fastlife_kernels import Epilogue


class Chain:
    """Hidden values are bfloat16 under CUDA autocast; inputs, results and weight gradients never are.

    A stage's *signal* is the gradient for its output before the activation.
    """

    def __init__(self, plan: Plan, backend: str, samples: int = 0) -> None:
        """Stages that PyTorch runs quicker on so many `samples` go to it, and so do those with groups."""
        self.plan, self.stages, self.kernels = plan, plan.stages, backends.kernels(backend)
        self.in_pytorch = [stage for stage in self.stages if stage.groups > 1 or stage.favours_pytorch(samples)]
        weight = plan.stages[0].weight
        if self.in_pytorch:
            backends.choose("reference", weight)
        self.dtype = weight.dtype
        self.hidden = torch.bfloat16 if weight.is_cuda and torch.is_autocast_enabled("cuda") else self.dtype

    def _kernels_for(self, stage: Stage) -> ModuleType:
        return reference if any(stage is other for other in self.in_pytorch) else self.kernels

    def operands(self) -> list[Tensor | None]:
        return [tensor for stage in self.stages for tensor in (stage.weight, stage.bias, stage.skip)]

    def leave(self, y: Tensor) -> Tensor:
        """NHWC memory as the module's result."""
        if len(self.plan.result) == 3:
            return y.view(len(y), *self.plan.output).permute(0, 3, 1, 2)
        return y.view(len(y), *self.plan.result)

    def _like(self, x: Tensor) -> Tensor:
        return self.kernels.empty(x, x.shape, x.dtype)

    def _masked(self, x: Tensor, value: Tensor, slope: float) -> Tensor:
        return torch.ops.aten.leaky_relu_backward.grad_input(x, value, slope, False, grad_input=self._like(x))

    def output_for(self, stage: Stage, x: Tensor) -> Tensor:
        return self.kernels.empty(x, (len(x), *stage.output), self.dtype if stage is self.stages[-1] else self.hidden)

    def convolve(
        self, stage: Stage, x: Tensor, out: Tensor, epilogue: Epilogue, expert: Tensor | None = None
    ) -> Tensor:
        x = x.view(len(x), *stage.input)
        self._kernels_for(stage).convolve(stage.up, x, stage.weight, out, stage.stride, stage.pad, epilogue, expert)
        return out

    def forward(self, x: Tensor, expert: Tensor | None = None, keep: bool = True) -> list[Tensor]:
        """Each stage's input and the last one's output, or only that without `keep`."""
        if self.plan.slope != 1:
            x = torch.ops.aten.leaky_relu.out(x, self.plan.slope, out=self._like(x))
        values = [x]
        for stage in self.stages:
            epilogue = Epilogue(stage.bias, stage.activation, stage.slope, skip=stage.skip)
            out = self.convolve(stage, values[-1], self.output_for(stage, x), epilogue, expert)
            values = [*values, out] if keep else [out]
        return values

    def _adjoint(self, stage: Stage, signal: Tensor, dtype: torch.dtype, value: Tensor, slope: float) -> Tensor:
        """The gradient for the stage's input `value`, taken back through the leaky ReLU that made it."""
        out = self.kernels.empty(signal, (len(signal), *stage.input), dtype)
        epilogue = Epilogue() if slope == 1 else Epilogue(slope=slope, mask=value.view_as(out))
        signal = signal.view(len(signal), *stage.output)
        self._kernels_for(stage).convolve(
            not stage.up, signal, stage.weight, out, stage.stride, stage.pad, epilogue, None
        )
        return out.view_as(value)

    def _through(self, stage: Stage, gradient: Tensor, value: Tensor) -> Tensor:
        """A gradient for the stage's output, taken back through its activation."""
        if stage.activation == "leaky":
            return gradient if stage.linear else self._masked(gradient, value, stage.slope)
        return getattr(torch.ops.aten, f"{stage.activation}_backward")(gradient, value)

    def backward(self, values: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """Each stage's signal."""
        last = self.stages[-1]
        signals = [self._through(last, gradient.view(len(gradient), *last.output), values[-1])]
        for i in range(len(self.stages) - 1, 0, -1):
            before = self.stages[i - 1]
            signal = self._adjoint(self.stages[i], signals[0], self.hidden, values[i], before.slope)
            signals.insert(0, signal if before.activation == "leaky" else self._through(before, signal, values[i]))
        return signals

    def input_gradient(self, value: Tensor, signal: Tensor) -> Tensor:
        """From the first stage's input and signal, as NHWC."""
        return self._adjoint(self.stages[0], signal, self.dtype, value, self.plan.slope)

    def tangents(self, values: Sequence[Tensor], tangent: Tensor, skips: Sequence[Tensor | None]) -> list[Tensor]:
        """How `values` change along a change of the input and of the skip links, for piecewise-linear stages."""
        tangents = [tangent if self.plan.slope == 1 else self._masked(tangent, values[0], self.plan.slope)]
        for stage, value, skip in zip(self.stages, values[1:], skips, strict=True):
            epilogue = Epilogue(slope=stage.slope, mask=None if stage.linear else value, skip=skip)
            tangents.append(self.convolve(stage, tangents[-1], self.output_for(stage, tangent), epilogue))
        return tangents

    def gradients(
        self, values: Sequence[Tensor], signals: Sequence[Tensor], wanted: Sequence[bool], bias_rows: int | None = None
    ) -> list[Tensor | None]:
        """For those of `operands` that are wanted. Only the first `bias_rows` samples count for the biases."""
        gradients: list[Tensor | None] = []
        for i, (stage, value, signal) in enumerate(zip(self.stages, values, signals, strict=False)):
            weight, bias, skip = wanted[3 * i : 3 * i + 3]
            gradients += [
                self._weight_gradient(stage, value.view(len(value), *stage.input), signal) if weight else None,
                self.kernels.column_sums(signal[:bias_rows].view(-1, stage.output[2]))[None] if bias else None,
                signal if skip else None,
            ]
        return gradients

    def _weight_gradient(self, stage: Stage, value: Tensor, signal: Tensor) -> Tensor:
        big, small = (signal, value) if stage.up else (value, signal)
        geometry = (stage.weight.shape[2], stage.weight.shape[3]), stage.stride, stage.pad
        if stage.groups > 1:
            return reference.weight_gradient(big, small, *geometry, stage.groups)
        return self._kernels_for(stage).weight_gradient(big, small, *geometry)
