"""Planning a run of layers as a list of stages: fused convolutions on NHWC images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastlife.ops import layers
from fastlife.ops.layers import Layer, NotPlain

Shape = tuple[int, int, int]  # height, width, channels


@dataclass
class Stage:
    """One convolution with its bias, skip link and activation. A linear layer is a 1x1 convolution of a 1x1 image."""

    up: bool
    weight: Tensor  # [experts, K, kh, kw, C], a differentiable function of the layer's
    bias: Tensor | None  # [experts, output channels]
    input: Shape
    output: Shape
    stride: int = 1
    pad: int = 0
    groups: int = 1
    skip: Tensor | None = None  # [n, *output]
    activation: str = "leaky"
    slope: float = 1.0
    origin: str = ""

    @property
    def linear(self) -> bool:
        return self.activation == "leaky" and self.slope == 1.0

    @property
    def flops(self) -> int:
        """For one sample, done directly."""
        height, width, _ = self.input if self.up else self.output
        return 2 * height * width * math.prod(self.weight.shape[1:])

    def favours_pytorch(self, samples: int) -> bool:
        """oneDNN and cuDNN run large convolutions at the machine's limit. Only fewer products can beat that."""
        (_, filters, *kernel, channels), small = self.weight.shape, self.input if self.up else self.output
        if min(filters, channels) < 16 or small[:2] == (1, 1):
            return False
        geometry = (*kernel, self.stride, self.pad)
        if self.weight.is_cuda:
            return geometry != (4, 4, 2, 1) and samples * self.flops > 2e9
        return max(kernel) > 4 and samples * self.flops > 2e8


@dataclass
class Plan:
    stages: list[Stage]
    input: Shape
    output: Shape
    result: tuple[int, ...]  # the shape of one sample as the module returns it
    slope: float = 1.0  # of a leaky ReLU before the first stage

    def favours_pytorch(self, samples: int) -> bool:
        theirs = sum(stage.flops for stage in self.stages if stage.favours_pytorch(samples))
        return theirs > sum(stage.flops for stage in self.stages) / 2


def to_nhwc(x: Tensor) -> Tensor:
    """From NCHW, or from a batch of vectors."""
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x[:, None, None]).contiguous()


def _row(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias[None]


def _channels_last(rows: Tensor, channels: int) -> Tensor:
    return rows.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1, 2).contiguous()


class _Planner:
    """Takes one layer after another. It changes nothing where it raises `NotPlain`."""

    def __init__(self, x: Tensor, whole: bool) -> None:
        self.x, self.whole = x, whole
        self.size = tuple(x.shape)  # as the module sees it
        self.first = self.image = (1, 1, x.shape[1]) if x.ndim == 2 else (x.shape[2], x.shape[3], x.shape[1])
        self.in_order = x.ndim == 2  # whether `size` counts the values in memory's order, rather than channels first
        self.stages: list[Stage] = []
        self.slope = 1.0

    def take(self, layer: Layer) -> None:
        size = layer.size(self.size)
        if size[:1] != self.size[:1]:
            raise NotPlain("it mixes the samples")
        match layer:
            case layers.Convolution():
                self._convolution(layer, size)
            case layers.Dense():
                self._dense(layer)
            case layers.Activation(name="leaky") if not self.stages and not self.whole and self.slope == 1:
                self.slope = layer.slope
            case layers.Activation(name="leaky" | "sigmoid" | "tanh"):
                stage = self._open_stage()
                stage.activation, stage.slope = layer.name, layer.slope
            case layers.BatchNorm():
                scale = (layer.variance + layer.epsilon).rsqrt() * (1 if layer.weight is None else layer.weight)
                self._fold(scale, (0 if layer.bias is None else layer.bias) - layer.mean * scale)
            case layers.Shift():
                self._fold(None, layer.other.flatten())
            case layers.Add():
                self._skip(layer.other)
            case layers.Permute():
                self._permute(layer.order)
            case layers.Reshape() | layers.Contiguous():
                pass
            case _:
                raise NotPlain("no kernel has it")
        self.size = size

    def _align(self) -> None:
        """Makes memory hold what `size` says, with the channels last."""
        if len(self.size) not in (2, 4):
            raise NotPlain("its input is neither [n, features] nor NCHW")
        channels, height, width = (*self.size[1:], 1, 1)[:3]
        wanted, flat = (height, width, channels), self.image[:2] == (1, 1) or self.image[2] == 1
        if self.image == wanted and not self.in_order:
            return
        if not (flat or self.in_order):
            raise NotPlain("its input is a reshaped image")
        if min(channels, height * width) > 1:  # reorder the rows of the linear layer that made it
            stage = self.stages[-1] if self.stages else None
            if stage is None or stage.up or stage.skip is not None or stage.groups > 1:
                raise NotPlain("its input is an image that no linear layer made")
            if not stage.output == self.image == (1, 1, self.image[2]):
                raise NotPlain("its input is a reshaped image")
            stage.weight = _channels_last(stage.weight, channels)
            stage.bias = None if stage.bias is None else _channels_last(stage.bias, channels)
        self.image, self.in_order = wanted, False

    def _permute(self, order: tuple[int, ...]) -> None:
        if order == (0, 2, 3, 1):
            self._align()
            self.in_order = True
        elif self.in_order or self.image[:2] == (1, 1):
            self.image, self.in_order = (self.size[1], self.size[2], self.size[3]), False
        else:
            raise NotPlain("its input does not have the channels last")

    def _append(self, stage: Stage) -> None:
        self.stages.append(stage)
        self.image, self.in_order = stage.output, False

    def _convolution(self, layer: layers.Convolution, size: layers.Size) -> None:
        if self.whole and layer.groups > 1:
            raise NotPlain("it has groups")
        self._align()
        weight, output = to_nhwc(layer.weight)[None], (size[2], size[3], size[1])
        geometry = layer.stride, layer.pad, layer.groups
        self._append(Stage(layer.up, weight, _row(layer.bias), self.image, output, *geometry, origin=layer.origin))

    def _dense(self, layer: layers.Dense) -> None:
        weight, (outputs, inputs) = layer.weight, layer.weight.shape
        if not self.in_order and self.image[:2] != (1, 1):  # reorder the weights' columns rather than the activations
            weight = weight.unflatten(1, (self.image[2], -1)).transpose(1, 2)
        weight = weight.reshape(1, outputs, 1, 1, inputs).contiguous()
        self._append(Stage(False, weight, _row(layer.bias), (1, 1, inputs), (1, 1, outputs)))

    def _open_stage(self) -> Stage:
        """The stage that an activation or a norm can join: the last one or, in a whole network, a new identity."""
        if not self.stages or not self.stages[-1].linear:
            if not self.whole:
                raise NotPlain("it does not follow a convolution or a linear layer")
            identity = torch.eye(self.image[2], dtype=self.x.dtype, device=self.x.device)
            self.stages.append(Stage(False, identity[None, :, None, None], None, self.image, self.image))
        return self.stages[-1]

    def _fold(self, scale: Tensor | None, shift: Tensor) -> None:
        """Each channel times its scale, plus its shift."""
        self._align()
        stage = self._open_stage()
        repeats, rest = divmod(stage.output[2], len(shift))
        if rest or stage.skip is not None or (stage.up and stage.groups > 1):
            raise NotPlain("it cannot be folded into the weights before it")
        if scale is not None:
            scale = scale.repeat(repeats)[None]
            stage.weight = stage.weight * (scale if stage.up else scale[..., None, None, None])
            stage.bias = None if stage.bias is None else stage.bias * scale
        shift = shift.repeat(repeats)[None]
        stage.bias = shift if stage.bias is None else stage.bias + shift

    def _skip(self, other: Tensor) -> None:
        if self.whole:
            raise NotPlain("it has a skip link")
        stage = self._open_stage()
        if stage.skip is not None:
            raise NotPlain("it is a second skip link")
        self._align()
        stage.skip = to_nhwc(other).view(len(other), *stage.output)

    def plan(self) -> Plan:
        if not self.stages:
            raise NotPlain("it is next to no convolution or linear layer")
        if len(self.size) == 4:
            self._align()
        elif not (self.in_order or self.image[:2] == (1, 1) or self.image[2] == 1):
            raise NotPlain("it reorders an image")
        return Plan(self.stages, self.first, self.image, self.size[1:], self.slope)


def _planner(x: Tensor, whole: bool) -> _Planner:
    if x.ndim not in (2, 4):
        raise NotPlain("its input is neither [n, features] nor NCHW")
    return _Planner(x, whole)


def simplified(run: Sequence[Layer]) -> Iterator[Layer]:
    """The same function, with each change of size joined to its convolution where that is cheaper."""
    rest = list(run)
    while rest:
        rest[:2] = (len(rest) > 1 and layers.joined(*rest[:2])) or rest[:2]
        yield rest.pop(0)


def whole_plan(run: Sequence[Layer], x: Tensor) -> Plan:
    """For all the layers, and for any number of samples like those of `x`. Raises `NotPlain`."""
    planner = _planner(x, whole=True)
    for layer in simplified(run):
        planner.take(layer)
    return planner.plan()


def longest_plan(run: Sequence[Layer], x: Tensor) -> tuple[Plan, int]:
    """For as many of the first layers as possible, and how many those are. Raises `NotPlain` if that is none."""
    planner, count = _planner(x, whole=False), 0
    try:
        for layer in run:
            planner.take(layer)
            count += 1
    except NotPlain:
        if not count:
            raise
    try:
        if not isinstance(run[count - 1], layers.Contiguous):
            return planner.plan(), count
        reason = NotPlain("it copies its input")
    except NotPlain as error:
        reason = error
    if count == 1:
        raise reason
    return longest_plan(run[: count - 1], x)
