"""An ONNX graph under construction."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fastlife.types import Array

IR_VERSION = 8
Operand = str | Array | float | list[int]


class Graph:
    def __init__(self, opset: int = 17) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.includes = False  # whether it holds another model
        self.scope = "glue"  # begins each node's name; only those in the scope "layer" are quantised

    def __call__(self, kind: str, *inputs: Operand, name: str = "", **attributes: Any) -> str:
        """Adds a node. Arrays and floats become constants, and lists become int64 constants."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                dtype = np.int64 if isinstance(value, list) else getattr(value, "dtype", np.float32)
                self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        node = f"{self.scope}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name or node], node, **attributes))
        return name or node

    def reduce(self, kind: str, x: Operand, axes: int | Sequence[int], keep: bool = False) -> str:
        listed = [axes] if isinstance(axes, int) else list(axes)
        if self.opset < 18:
            return self(kind, x, axes=listed, keepdims=int(keep))
        return self(kind, x, listed, keepdims=int(keep))

    def named_constant(self, name: str, value: Array) -> str:
        self.constants.append(numpy_helper.from_array(value, name))
        return name

    def include(self, model: ModelProto, x: str) -> list[str]:
        """Adds a whole model of one input, and returns its outputs.

        Its products with weights go in the scope "layer", and so does what lies directly between its convolutions.
        """
        graph = onnx.compose.add_prefix(model, f"part{len(self.nodes)}/").graph
        self("Identity", x, name=graph.input[0].name)
        weights = {constant.name for constant in graph.initializer}
        convolved: set[str] = set()
        for node in graph.node:
            weighted = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[1] in weights
            between = node.op_type in ("Relu", "Add") and convolved.issuperset(node.input)
            if weighted or between:
                node.name = f"layer/{node.name}"
            if between or node.op_type.startswith("Conv"):
                convolved.add(node.output[0])
        self.includes = True
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def model(
        self,
        inputs: Mapping[str, Sequence[int | str]],
        outputs: Mapping[str, Sequence[int | str]],
        metadata: Mapping[str, Any],
    ) -> ModelProto:
        """The shapes are of one sample."""
        sides = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in side.items()]
            for side in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, "fastlife", next(sides), next(sides), self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="fastlife")
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        return model
