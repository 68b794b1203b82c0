"""The student's ONNX graphs, built from its weights in the form that ONNX Runtime runs fastest."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from .preprocess import Array

OPSET, IR_VERSION = 17, 8
Shape = tuple[int, int, int]  # height, width, channels


@dataclass
class Layer:
    """A convolution or its transpose, with its activation. A linear layer has 1x1 images on both sides."""

    up: bool
    weight: Array  # [K, kh, kw, C], from C to K, or from K to C if `up`
    bias: Array
    input: Shape
    output: Shape
    stride: int
    pad: int
    activation: str
    slope: float

    @property
    def dense(self) -> bool:
        return self.input[:2] == self.output[:2] == self.weight.shape[1:3] == (1, 1)


@dataclass
class Student:
    size: int
    channels: int
    encoder: list[Layer]  # to the latent mean
    decoder: list[Layer]
    classifier: list[Layer]  # empty without labels
    expert_head: tuple[Array, Array, Array] | None  # weight, bias and codes, if the decoder sees the expert
    sees_label: bool
    domains: tuple[Array, Array]  # each one's mean appearance and whitening matrix


class Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.scope = "layer"  # only nodes in this scope are quantised

    def __call__(self, kind: str, *inputs: str | Array | float | list[int], name: str = "", **attributes: Any) -> str:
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

    def model(
        self, inputs: Mapping[str, Sequence[int]], outputs: Mapping[str, Sequence[int]], metadata: Mapping[str, Any]
    ) -> ModelProto:
        sides = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in side.items()]
            for side in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, "fastlife", next(sides), next(sides), self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="fastlife")
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        return model

    def activate(self, x: str, layer: Layer) -> str:
        if layer.activation != "leaky":
            return self(layer.activation.capitalize(), x)
        return x if layer.slope == 1 else self("LeakyRelu", x, alpha=layer.slope) if layer.slope else self("Relu", x)

    def dense(self, x: str, layer: Layer, before: Shape, after: Shape) -> str:
        """Training orders the values channels last; the weights are reordered, so that the graph never transposes."""
        weight = layer.weight[:, 0, 0].T if layer.up else layer.weight[:, 0, 0]
        weight = weight.reshape(*after, *before).transpose(2, 0, 1, 5, 3, 4).reshape(weight.shape)
        bias = layer.bias.reshape(after).transpose(2, 0, 1).reshape(-1)
        x = self.activate(self("Gemm", x, weight, bias, transB=1), layer)
        return x if after[:2] == (1, 1) else self("Reshape", x, [-1, after[2], *after[:2]])

    def upsample(self, x: str, layer: Layer) -> str:
        """A 4x4 transposed convolution of stride 2, as a 2x2 convolution to its four phases, interleaved."""
        k, _, _, c = layer.weight.shape
        weight = (
            layer.weight.reshape(k, 2, 2, 2, 2, c)[:, ::-1, :, ::-1].transpose(2, 4, 5, 0, 1, 3).reshape(4 * c, k, 2, 2)
        )
        x = self.activate(self("Conv", x, weight, np.tile(layer.bias, 4), pads=[1] * 4), layer)
        if c < 8:
            return self("Slice", self("DepthToSpace", x, blocksize=2), [1, 1], [-1, -1], [2, 3])
        # Gathering whole pixels is several times quicker, and the transposes cancel against the runtime's own.
        height, width, _ = layer.output
        y, x_ = np.mgrid[1 : height + 1, 1 : width + 1]
        places = 4 * (y // 2 * (width // 2 + 1) + x_ // 2) + 2 * (y % 2) + x_ % 2
        pixels = self("Reshape", self("Transpose", x, perm=[0, 2, 3, 1]), [0, -1, c])
        return self("Transpose", self("Gather", pixels, places.astype(np.int32), axis=1), perm=[0, 3, 1, 2])

    def network(self, x: str, layers: list[Layer], before: Shape, last: Shape | None = None) -> str:
        for layer, after in zip(
            layers, [*(following.input for following in layers[1:]), last or layers[-1].output], strict=True
        ):
            if layer.dense:
                x = self.dense(x if before[:2] == (1, 1) else self("Flatten", x), layer, before, after)
            elif (
                layer.up
                and (layer.weight.shape[1:3], layer.stride, layer.pad) == ((4, 4), 2, 1)
                and layer.output[0] == 2 * layer.input[0]
            ):
                x = self.upsample(x, layer)
            else:
                geometry: dict[str, Any] = {"strides": [layer.stride] * 2, "pads": [layer.pad] * 4}
                if layer.up:
                    reach = [
                        (layer.input[i] - 1) * layer.stride - 2 * layer.pad + layer.weight.shape[i + 1] for i in (0, 1)
                    ]
                    geometry["output_padding"] = [layer.output[i] - reach[i] for i in (0, 1)]
                x = self(
                    "ConvTranspose" if layer.up else "Conv",
                    x,
                    layer.weight.transpose(0, 3, 1, 2),
                    layer.bias,
                    **geometry,
                )
                x = self.activate(x, layer)
            before = after if layer.dense else layer.output
        return x

    def appearance(self, x: str, size: int, channels: int) -> str:
        """fastlife.parts.features.appearance."""

        def pool(x: str, cell: int) -> str:
            return self("AveragePool", x, kernel_shape=[cell] * 2, strides=[cell] * 2)

        def root(x: str, cell: int, weight: float) -> str:
            return self("Mul", self("Sqrt", self("Add", pool(x, cell), 1e-4)), weight)

        def edge(axis: int) -> str:
            gap = self(
                "Abs", self("Sub", self("Slice", grey, [1], [32], [axis]), self("Slice", grey, [0], [31], [axis]))
            )
            return self("Pad", gap, [0] * 4 + [int(i == axis) for i in range(4)])

        x = pool(x, size // 32) if size > 32 else x
        red, green, blue = (self("Slice", x, [i], [i + 1], [1]) if channels == 3 else x for i in range(3))
        grey = self("Mul", self("Sum", red, green, blue), 1 / 3)
        colours = self("Sub", red, green), self("Sub", blue, green)
        groups = [
            pool(grey, 4),
            *(pool(colour, 8) for colour in colours),
            *(root(edge(axis), 8, 3.0) for axis in (3, 2)),
            root(self("Mul", grey, self("Sub", 1.0, grey)), 8, 2.0),
            root(self("Add", *(self("Abs", colour) for colour in colours)), 16, 2.0),
        ]
        return self("Concat", *(self("Flatten", group) for group in groups), axis=1)

    def novelty(self, features: str, mean: Array, whitening: Array, half: bool) -> str:
        matrix = self("Cast", whitening.astype(np.float16), to=TensorProto.FLOAT) if half else whitening
        distances = self("ReduceL2", self("MatMul", self("Sub", features, mean[:, None]), matrix), axes=[2], keepdims=0)
        return self("ReduceMin", distances, axes=[0], keepdims=0, name="score")


def student_model(student: Student, metadata: Mapping[str, Any], compact: bool = False) -> ModelProto:
    """With `compact`, the score's matrices are stored as float16."""
    g, image = Graph(), (student.size, student.size, student.channels)
    latent, picture = student.decoder[0].input, (student.channels, student.size, student.size)
    outputs = {"latent": latent[2:], "reconstruction": picture, "score": ()}
    parts = [g.network("image", student.encoder, image)]
    logits = g.network("image", student.classifier, image) if student.classifier else None
    g.scope = "glue"
    if student.expert_head:
        weight, bias, codes = student.expert_head
        parts.append(g("MatMul", g("Softmax", g("Gemm", parts[0], weight, bias, transB=1)), codes))
    if logits:
        outputs["logits"] = student.classifier[-1].output[2:]
        parts += [g("Softmax", logits)] * student.sees_label
        g("Identity", logits, name="logits")
    g("Concat", *parts, axis=1, name="latent")
    g.novelty(g.appearance("image", student.size, student.channels), *student.domains, compact)
    g.scope = "layer"
    g("Identity", g.network("latent", student.decoder, latent, image), name="reconstruction")
    return g.model({"image": picture}, outputs, metadata)


def decoder_model(student: Student, metadata: Mapping[str, Any]) -> ModelProto:
    g, latent = Graph(), student.decoder[0].input
    g(
        "Identity",
        g.network("latent", student.decoder, latent, (student.size, student.size, student.channels)),
        name="image",
    )
    return g.model({"latent": latent[2:]}, {"image": (student.channels, student.size, student.size)}, metadata)
