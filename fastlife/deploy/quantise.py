"""int8 weights and activations, in standard operators."""

import copy
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from fastlife.deploy.tracing import quietly
from fastlife.types import Array
from fastlife_export.runtime import session

BATCH_VALUES, SAMPLED_VALUES = 2**18, 2**14
CLIPPED = 3e-4  # the share of a tensor's values that may lie beyond each end of its range
WEIGHT_LEVELS = 64  # on each side of zero, under `reduce_range`
WEIGHTS = {
    "per_channel": True,
    "weight_type": quantization.QuantType.QInt8,
    "reduce_range": True,  # 7 bits: without VNNI, 8-bit products overflow
}


class Observed(NamedTuple):
    means: Array  # of a tensor's channels
    limits: Array  # of nearly all its values


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name: str, values: Array) -> None:
        step = max(1, min(64, BATCH_VALUES // values[0].size))
        self.batches = ({name: values[start : start + step]} for start in range(0, len(values), step))

    def get_next(self) -> dict[str, Array] | None:
        return next(self.batches, None)


def _observed(model: onnx.ModelProto, names: list[str], inputs: Array) -> dict[str, Observed]:
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner, random = session(probe.SerializeToString()), np.random.default_rng(0)
    means: dict[str, list[Array]] = {name: [] for name in names}
    values: dict[str, list[Array]] = {name: [] for name in names}
    for feed in _Batches(model.graph.input[0].name, inputs).batches:
        for name, found in zip(names, runner.run(names, feed), strict=True):
            means[name].append(found.mean((0, *range(2, found.ndim))))
            values[name].append(random.choice(found.reshape(-1), SAMPLED_VALUES))
    return {
        name: Observed(np.mean(means[name], 0), np.quantile(values[name], [CLIPPED, 1 - CLIPPED])) for name in names
    }


def _correct_bias(weight: onnx.TensorProto, bias: onnx.TensorProto, input_mean: Array) -> None:
    """Rounding the weights shifts each output by a constant, since the inputs are not centred. This takes it off."""
    exact = numpy_helper.to_array(weight)
    step = np.abs(exact).max((1, 2, 3), keepdims=True) / WEIGHT_LEVELS + 1e-12
    error = (np.rint(exact / step) * step - exact).sum((2, 3))
    groups = input_mean.reshape(-1, exact.shape[1])
    shift = (error * groups.repeat(len(exact) // len(groups), 0)).sum(1)
    bias.CopyFrom(numpy_helper.from_array((numpy_helper.to_array(bias) - shift).astype(np.float32), bias.name))


def _prepare_deep_layers(model: onnx.ModelProto, inputs: Array) -> dict[str, Any]:
    """A backbone's errors add up over dozens of layers. Corrects their biases, and returns ranges without outliers."""
    nodes = [
        node for node in model.graph.node if node.name.startswith("layer/") and node.op_type in ("Conv", "Relu", "Add")
    ]
    if not nodes:
        return {}
    constants = {constant.name: constant for constant in model.graph.initializer}
    before_relu = {node.input[0] for node in nodes if node.op_type == "Relu"}
    names = sorted({name for node in nodes for name in (node.input[0], node.output[0])} - before_relu)
    observed = _observed(model, names, inputs)
    for node in nodes:
        if node.op_type == "Conv" and node.input[2:] and node.input[2] in constants and node.input[0] in observed:
            _correct_bias(constants[node.input[1]], constants[node.input[2]], observed[node.input[0]].means)
    return {
        name: [{"rmin": np.float32(own.limits[0]), "rmax": np.float32(own.limits[1])}] for name, own in observed.items()
    }


def quantised(model: onnx.ModelProto, inputs: Array) -> onnx.ModelProto:
    """The networks' layers are quantised in QDQ form, with ranges from `inputs`. The rest stays in float32.

    A transformer's activations have outliers that no fixed range suits, so its products find theirs as they run.
    """
    layers = [node for node in model.graph.node if node.name.startswith("layer")]
    static = [node.name for node in layers if node.op_type != "MatMul"]
    dynamic = [node.name for node in layers if node.op_type == "MatMul"]
    options = {"TensorQuantOverrides": _prepare_deep_layers(model, inputs)}
    with tempfile.TemporaryDirectory() as folder, quietly():
        file = Path(folder, "model.onnx")
        quantization.shape_inference.quant_pre_process(model, file, skip_optimization=True, skip_symbolic_shape=True)
        if static:
            batches = _Batches(model.graph.input[0].name, inputs)
            activations = quantization.QuantType.QUInt8
            quantization.quantize_static(
                file,
                file,
                batches,
                nodes_to_quantize=static,
                activation_type=activations,
                extra_options=options,
                **WEIGHTS,
            )
        if dynamic:
            quantization.quantize_dynamic(file, file, ["MatMul"], nodes_to_quantize=dynamic, **WEIGHTS)
        return onnx.load(file)
