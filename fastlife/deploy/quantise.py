"""int8 weights and activations, in the QDQ form of standard operators."""

import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization

from fastlife.types import Array


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name: str, values: Array) -> None:
        self.batches = ({name: values[start : start + 64]} for start in range(0, len(values), 64))

    def get_next(self) -> dict[str, Array] | None:
        return next(self.batches, None)


def quantised(model: onnx.ModelProto, inputs: Array) -> onnx.ModelProto:
    """The networks' layers are quantised, with ranges from `inputs`. The score stays in float32."""
    layers = [node.name for node in model.graph.node if node.name.startswith("layer") and node.op_type != "Identity"]
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        quantization.shape_inference.quant_pre_process(model, source, skip_optimization=True, skip_symbolic_shape=True)
        quantization.quantize_static(
            source,
            result,
            _Batches(model.graph.input[0].name, inputs),
            nodes_to_quantize=layers,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            reduce_range=True,  # 7-bit weights: without VNNI, 8-bit products overflow
        )
        return onnx.load(result)
