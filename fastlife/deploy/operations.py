"""The few PyTorch operations that stand between fastlife's networks, as ONNX nodes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fastlife.deploy import layers
from fastlife.deploy.graph import Graph


def _slice(g: Graph, x: str, index: tuple[slice, ...]) -> str:
    cuts = {axis: part for axis, part in enumerate(index) if part != slice(None)}
    ends = [2**62 if part.stop is None else part.stop for part in cuts.values()]
    return g("Slice", x, [part.start or 0 for part in cuts.values()], ends, list(cuts))


def _pad(g: Graph, x: str, pad: tuple[int, ...], **defaults: Any) -> str:
    left, right, top, bottom = (*pad, 0, 0)[:4]
    return g("Pad", x, [0, 0, top, left, 0, 0, bottom, right])


def _pool(g: Graph, x: str, cell: int) -> str:
    return x if cell == 1 else g("AveragePool", x, kernel_shape=[cell] * 2, strides=[cell] * 2)


def _convolution(g: Graph, layer: nn.Conv2d, x: str) -> str:
    weights = (layers.array(tensor) for tensor in (layer.weight, layer.bias) if tensor is not None)
    geometry: dict[str, Any] = {"strides": layer.stride, "pads": [*layer.padding] * 2, "dilations": layer.dilation}
    return g("Conv", x, *weights, group=layer.groups, **geometry)


# The layers of the small backbone.
MODULES: dict[type, Callable[[Graph, Any, str], str]] = {
    nn.Conv2d: _convolution,
    nn.ReLU: lambda g, layer, x: g("Relu", x),
    nn.Identity: lambda g, layer, x: x,
}


def _node(kind: str) -> Callable[..., str]:
    return lambda g, *operands: g(kind, *operands)


# By function, or by the name of a tensor's method. Each takes the graph, and then PyTorch's arguments.
OPERATIONS: dict[Any, Callable[..., str]] = {
    operator.add: _node("Add"),
    operator.sub: _node("Sub"),
    operator.mul: _node("Mul"),
    operator.truediv: _node("Div"),
    operator.pow: _node("Pow"),
    operator.matmul: _node("MatMul"),
    operator.getitem: _slice,
    F.avg_pool2d: _pool,
    F.pad: _pad,
    torch.cat: lambda g, parts, axis: g("Concat", *parts, axis=axis),
    "abs": _node("Abs"),
    "sqrt": _node("Sqrt"),
    "float": _node("Identity"),
    "to": lambda g, x, dtype: x,  # everything here is float32
    F.normalize: lambda g, x, **defaults: g("LpNormalization", x, axis=1),
    "mean": lambda g, x, axes: g.reduce("ReduceMean", x, axes),
    "clamp": _node("Clip"),
    "exp": _node("Exp"),
    "minimum": _node("Min"),
    "amax": lambda g, x, axis: g.reduce("ReduceMax", x, axis),
    "amin": lambda g, x, axis: g.reduce("ReduceMin", x, axis),
    "expand": lambda g, x, *shape: g("Expand", x, [max(1, size) for size in shape]),
    "flatten": lambda g, x, axis: g("Flatten", x, axis=axis),
    "unsqueeze": lambda g, x, axis: g("Unsqueeze", x, [axis]),
    "norm": lambda g, x, dim, keepdim=False: g.reduce("ReduceL2", x, dim, keepdim),
    "softmax": lambda g, x, axis: g("Softmax", x, axis=axis),
}
