"""The fast writer: plain layers as ONNX nodes, in the form that ONNX Runtime runs fastest."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor

from fastlife.deploy.graph import Graph
from fastlife.ops.plain import Plan, Shape, Stage
from fastlife.types import Array


def array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _weights(stage: Stage) -> tuple[Array, Array]:
    """The weight [K, kh, kw, C] and the bias."""
    return array(stage.weight[0]), np.zeros(stage.output[2], np.float32) if stage.bias is None else array(stage.bias[0])


def _is_dense(stage: Stage) -> bool:
    return stage.input[:2] == stage.output[:2] == stage.weight.shape[2:4] == (1, 1)


def _doubles(stage: Stage) -> bool:
    geometry = (*stage.weight.shape[2:4], stage.stride, stage.pad)
    return stage.up and geometry == (4, 4, 2, 1) and stage.output[0] == 2 * stage.input[0]


def _activate(g: Graph, x: str, stage: Stage) -> str:
    if stage.activation != "leaky":
        return g(stage.activation.capitalize(), x)
    if stage.linear:
        return x
    return g("LeakyRelu", x, alpha=stage.slope) if stage.slope else g("Relu", x)


def _dense(g: Graph, x: str, stage: Stage, before: Shape, after: Shape) -> str:
    """Training orders the values channels last; the weights are reordered, so that the graph never transposes."""
    weight, bias = _weights(stage)
    weight = weight[:, 0, 0].T if stage.up else weight[:, 0, 0]
    weight = weight.reshape(*after, *before).transpose(2, 0, 1, 5, 3, 4).reshape(weight.shape)
    bias = bias.reshape(after).transpose(2, 0, 1).reshape(-1)
    return _activate(g, g("Gemm", x, weight, bias, transB=1), stage)


def _upsample(g: Graph, x: str, stage: Stage) -> str:
    """A 4x4 transposed convolution of stride 2, as a 2x2 convolution to its four phases, interleaved."""
    weight, bias = _weights(stage)
    k, _, _, c = weight.shape
    weight = weight.reshape(k, 2, 2, 2, 2, c)[:, ::-1, :, ::-1].transpose(2, 4, 5, 0, 1, 3).reshape(4 * c, k, 2, 2)
    x = _activate(g, g("Conv", x, weight, np.tile(bias, 4), pads=[1] * 4), stage)
    if c < 8:
        return g("Slice", g("DepthToSpace", x, blocksize=2), [1, 1], [-1, -1], [2, 3])
    # Gathering whole pixels is several times quicker, and the transposes cancel against the runtime's own.
    height, width, _ = stage.output
    down, across = np.mgrid[1 : height + 1, 1 : width + 1]
    places = 4 * (down // 2 * (width // 2 + 1) + across // 2) + 2 * (down % 2) + across % 2
    pixels = g("Reshape", g("Transpose", x, perm=[0, 2, 3, 1]), [0, -1, c])
    return g("Transpose", g("Gather", pixels, places.astype(np.int32), axis=1), perm=[0, 3, 1, 2])


def _convolution(g: Graph, x: str, stage: Stage) -> str:
    weight, bias = _weights(stage)
    geometry: dict[str, Any] = {"strides": [stage.stride] * 2, "pads": [stage.pad] * 4}
    if stage.up:
        reach = [(stage.input[i] - 1) * stage.stride - 2 * stage.pad + weight.shape[i + 1] for i in (0, 1)]
        geometry["output_padding"] = [stage.output[i] - reach[i] for i in (0, 1)]
    x = g("ConvTranspose" if stage.up else "Conv", x, weight.transpose(0, 3, 1, 2), bias, **geometry)
    return _activate(g, x, stage)


def first_outputs(plan: Plan, count: int) -> Plan | None:
    """The plan without its other outputs, such as an encoder's variances. None unless it ends in a linear layer."""
    last = plan.stages[-1]
    if last.up or not _is_dense(last):
        return None
    bias = None if last.bias is None else last.bias[:, :count]
    last = dataclasses.replace(last, weight=last.weight[:, :count], bias=bias, output=(1, 1, count))
    return dataclasses.replace(plan, stages=[*plan.stages[:-1], last], output=last.output, result=(count,))


def write(g: Graph, x: str, plan: Plan, flat: bool) -> str:
    """`flat` says whether x is a batch of vectors rather than of images."""
    g.scope, before = "layer", plan.input
    for stage, after in zip(plan.stages, [*(stage.input for stage in plan.stages[1:]), plan.output], strict=True):
        if _is_dense(stage):
            x = _dense(g, x if flat else g("Flatten", x), stage, before, after)
            before, flat = after, True
        else:
            if flat:
                x = g("Reshape", x, [-1, stage.input[2], *stage.input[:2]])
            x = _upsample(g, x, stage) if _doubles(stage) else _convolution(g, x, stage)
            before, flat = stage.output, False
    if flat != (len(plan.result) == 1):
        x = g("Reshape", x, [-1, *plan.result])
    g.scope = "glue"
    return x
