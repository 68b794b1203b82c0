"""Reading an nn.Sequential of plain layers as a list of fused convolutions on NHWC images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn


class PixelFlatten(nn.Module):
    """Flatten with the channels last, which is free on NHWC memory."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class PixelUnflatten(nn.Module):
    """The inverse of `PixelFlatten`, to images [channels, side, side]."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.unflattened_size = (channels, side, side)

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.unflattened_size[::-1]).permute(0, 3, 1, 2)


class NotPlain(Exception):
    """Says why a module cannot run on the kernels."""


Shape = tuple[int, int, int]  # height, width, channels


@dataclass
class Stage:
    """One convolution with its bias and activation. A linear layer is a 1x1 convolution of a 1x1 image."""

    up: bool
    weight: Tensor  # [experts, K, kh, kw, C], a differentiable function of the layer's
    bias: Tensor | None  # [experts, output channels]
    input: Shape
    output: Shape
    stride: int = 1
    pad: int = 0
    activation: str = "leaky"
    slope: float = 1.0

    @property
    def linear(self) -> bool:
        return self.activation == "leaky" and self.slope == 1.0

    @property
    def flops(self) -> int:
        """For one sample, done directly."""
        height, width, _ = self.input if self.up else self.output
        return 2 * height * width * math.prod(self.weight.shape[1:])

    @property
    def ordinary(self) -> bool:
        """Whether it is a wide convolution that Winograd does not cover."""
        (_, filters, *kernel, channels), small = self.weight.shape, self.input if self.up else self.output
        winograd = (*kernel, self.stride, self.pad) == (4, 4, 2, 1) and min(small[:2]) >= 3
        return min(filters, channels) >= 16 and small[:2] != (1, 1) and not winograd


@dataclass
class Plan:
    stages: list[Stage]
    input: Shape
    output: Shape
    result: tuple[int, ...]  # the shape of one sample as the module returns it

    def favours_pytorch(self, samples: int) -> bool:
        """oneDNN and cuDNN run ordinary convolutions at the machine's limit, which the kernels do not quite reach."""
        ordinary = sum(stage.flops for stage in self.stages if stage.ordinary)
        least = 1e10 if self.stages[0].weight.is_cuda else 2e8  # below this, fusing saves more than that
        return samples * ordinary > least and ordinary > 0.7 * sum(stage.flops for stage in self.stages)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise NotPlain(f"{type(module).__name__} has hooks")
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in module:
            yield from _layers(child)
    elif type(module) is not nn.Identity:
        yield module


def _bias(layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d) -> Tensor | None:
    return None if layer.bias is None else layer.bias[None]


def _convolution(layer: nn.Conv2d | nn.ConvTranspose2d, image: Shape) -> Stage:
    stride, kernel, padding = layer.stride[0], layer.kernel_size, layer.padding
    pads = {(k - 1) / 2 * (padding == "same") for k in kernel} if isinstance(padding, str) else set(padding)
    pad = int(min(pads))
    if (layer.groups, layer.dilation, layer.padding_mode, layer.stride[1], pads) != (1, (1, 1), "zeros", stride, {pad}):
        raise NotPlain(f"{layer} has groups, dilation, or uneven stride or padding")
    if up := isinstance(layer, nn.ConvTranspose2d):
        height, width = ((image[i] - 1) * stride - 2 * pad + kernel[i] + layer.output_padding[i] for i in (0, 1))
    else:
        height, width = ((image[i] + 2 * pad - kernel[i]) // stride + 1 for i in (0, 1))
    if layer.in_channels != image[2] or min(height, width) < 1 or max(layer.output_padding) >= stride:
        raise NotPlain(f"{layer} does not fit an input of height, width and channels {image}")
    weight = layer.weight.permute(0, 2, 3, 1).contiguous()[None]
    return Stage(up, weight, _bias(layer), image, (height, width, layer.out_channels), stride, pad)


def _dense(layer: nn.Linear, image: Shape, channels_first: bool) -> Stage:
    if layer.in_features != math.prod(image):
        raise NotPlain(f"{layer} does not fit an input of {math.prod(image)} values")
    weight = layer.weight
    if channels_first:  # reorder the weights' columns rather than the activations
        weight = weight.unflatten(1, (image[2], -1)).transpose(1, 2)
    weight = weight.reshape(1, layer.out_features, 1, 1, -1).contiguous()
    return Stage(False, weight, _bias(layer), (1, 1, layer.in_features), (1, 1, layer.out_features))


def _channels_last(rows: Tensor, channels: int) -> Tensor:
    return rows.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def _fold(norm: nn.BatchNorm2d, stage: Stage) -> None:
    if norm.training or norm.running_mean is None or norm.running_var is None:
        raise NotPlain("batch norm is not in eval mode")
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
    scale, shift = (t.repeat(stage.output[2] // norm.num_features)[None] for t in (scale, shift))
    stage.weight = stage.weight * (scale if stage.up else scale[..., None, None, None])
    stage.bias = shift if stage.bias is None else stage.bias * scale + shift


def plan(module: nn.Module, x: Tensor) -> Plan:
    """How `module` runs on a batch like `x`, which is [n, features] or NCHW. Raises `NotPlain`."""
    if x.ndim not in (2, 4):
        raise NotPlain("the input is neither [n, features] nor NCHW")
    shape = tuple(x.shape[1:])  # as the module sees it
    first = image = (1, 1, shape[0]) if x.ndim == 2 else (shape[1], shape[2], shape[0])  # as memory holds it
    stages: list[Stage] = []
    channels_first = False  # whether a flat `shape` orders the values otherwise than memory does

    def open_stage() -> Stage:
        """The stage that an activation or a norm can join: the last one, or else a new identity."""
        if not stages or not stages[-1].linear:
            identity = torch.eye(image[2], dtype=x.dtype, device=x.device)
            stages.append(Stage(False, identity[None, :, None, None], None, image, image))
        return stages[-1]

    layer: nn.Module
    for layer in _layers(module):
        if type(layer) is nn.Linear and len(shape) == 1:
            stages.append(_dense(layer, image, channels_first))
            image, shape, channels_first = stages[-1].output, (layer.out_features,), False
        elif (type(layer) is nn.Conv2d or type(layer) is nn.ConvTranspose2d) and len(shape) == 3:
            stages.append(_convolution(layer, image))
            image = stages[-1].output
            shape = (image[2], image[0], image[1])
        elif type(layer) is nn.ReLU or (type(layer) is nn.LeakyReLU and layer.negative_slope >= 0):
            open_stage().slope = float(getattr(layer, "negative_slope", 0))
        elif type(layer) in (nn.Sigmoid, nn.Tanh):
            open_stage().activation = type(layer).__name__.lower()
        elif type(layer) is nn.BatchNorm2d and len(shape) == 3:
            _fold(layer, open_stage())
        elif type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            channels_first |= len(shape) == 3 and image[0] * image[1] > 1
            shape = (math.prod(shape),)
        elif type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (0, -1) and math.prod(shape) == 1:
            shape = ()
        elif type(layer) is PixelFlatten and len(shape) == 3:
            shape = (math.prod(shape),)
        elif type(layer) in (nn.Unflatten, PixelUnflatten) and image[:2] == (1, 1) and len(shape) == 1:
            shape = tuple(layer(torch.empty(1, shape[0], device="meta")).shape[1:])
            if len(shape) != 3:
                raise NotPlain(f"{layer} does not make images")
            if type(layer) is nn.Unflatten and min(shape[0], shape[1] * shape[2]) > 1:
                stage = stages[-1] if stages and not stages[-1].up else None
                if stage is None or stage.output != image:
                    raise NotPlain(f"{layer} does not follow a linear layer")
                stage.weight = _channels_last(stage.weight, shape[0])
                stage.bias = None if stage.bias is None else _channels_last(stage.bias, shape[0])
            image = (shape[1], shape[2], shape[0])
        else:
            raise NotPlain(f"{type(layer).__name__} is not a plain layer here")
    if not stages or (len(shape) == 1 and image[0] * image[1] > 1):
        raise NotPlain("the module has no weights, or ends by flattening an image")
    if any(stage.weight.dtype != x.dtype or stage.weight.device != x.device for stage in stages):
        raise NotPlain("the weights and the input differ in dtype or device")
    return Plan(stages, first, image, shape)


def is_plain(module: nn.Module, x: Tensor) -> bool:
    try:
        plan(module, x)
    except NotPlain:
        return False
    return True
