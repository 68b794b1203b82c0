"""int8 weights and activations, in standard operators."""

import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization

from fastlife.deploy.tracing import quietly
from fastlife.types import Array

BATCH_VALUES = 2**18
WEIGHTS = {
    "per_channel": True,
    "weight_type": quantization.QuantType.QInt8,
    "reduce_range": True,  # 7 bits: without VNNI, 8-bit products overflow
}


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name: str, values: Array) -> None:
        step = max(1, min(64, BATCH_VALUES // values[0].size))
        self.batches = ({name: values[start : start + step]} for start in range(0, len(values), step))

    def get_next(self) -> dict[str, Array] | None:
        return next(self.batches, None)


def quantised(model: onnx.ModelProto, inputs: Array) -> onnx.ModelProto:
    """The networks' layers are quantised in QDQ form, with ranges from `inputs`. The rest stays in float32.

    A transformer's activations have outliers that no fixed range suits, so its products find theirs as they run.
    """
    layers = [node for node in model.graph.node if node.name.startswith("layer")]
    static = [node.name for node in layers if node.op_type != "MatMul"]
    dynamic = [node.name for node in layers if node.op_type == "MatMul"]
    with tempfile.TemporaryDirectory() as folder, quietly():
        file = Path(folder, "model.onnx")
        quantization.shape_inference.quant_pre_process(model, file, skip_optimization=True, skip_symbolic_shape=True)
        if static:
            batches = _Batches(model.graph.input[0].name, inputs)
            activations = quantization.QuantType.QUInt8
            quantization.quantize_static(
                file, file, batches, nodes_to_quantize=static, activation_type=activations, **WEIGHTS
            )
        if dynamic:
            quantization.quantize_dynamic(file, file, ["MatMul"], nodes_to_quantize=dynamic, **WEIGHTS)
        return onnx.load(file)
