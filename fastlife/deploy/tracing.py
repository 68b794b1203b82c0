"""A PyTorch module as ONNX, so that what it computes is written only once.

`torch.fx` lists its operations. Networks of plain layers go to the fast writer, other networks to `torch.onnx.export`,
and the few operations between them are in `operations`. A module with any other goes whole to `torch.onnx.export`.
"""

import contextlib
import contextvars
import io
import logging
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn

from fastlife.deploy import layers
from fastlife.deploy.graph import Graph
from fastlife.deploy.operations import MODULES, OPERATIONS
from fastlife.errors import InputError
from fastlife.nn import Network
from fastlife.nn.backbones import Backbone
from fastlife.ops.network import is_plain, plan

EXPORTER_OPSET = 18  # the oldest that torch.onnx.export writes
LARGE_CONSTANT = 10_000  # values


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter reports on its progress, and on libraries that are not needed."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)


_exported: contextvars.ContextVar[dict[nn.Module, onnx.ModelProto]] = contextvars.ContextVar("exported")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Inside, no module goes through torch.onnx.export twice."""
    token = _exported.set({})
    try:
        yield
    finally:
        _exported.reset(token)


def by_torch(module: nn.Module, x: Tensor) -> onnx.ModelProto:
    """With any batch size."""
    exported = _exported.get({})
    if module in exported:
        return exported[module]
    try:
        with quietly():
            program = torch.onnx.export(
                module,
                (x[:2].contiguous(),),
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                opset_version=EXPORTER_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch.onnx.export cannot write one of the networks: {cause}") from error
    assert program is not None
    return exported.setdefault(module, program.model_proto)


_ON_SHAPES = (getattr, operator.floordiv)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, Network) or super().is_leaf_module(module, name)


def _means_only(node: fx.Node) -> int | None:
    """k, if nothing but x[:, :k] reads the node."""
    (user, *others) = node.users
    if others or user.target is not operator.getitem:
        return None
    index: Any = user.args[1]
    return index[1].stop if len(index) == 2 and index[0] == slice(None) and index[1].start is None else None


class _Writer(fx.Interpreter):
    """Runs the traced module, and writes a node for each value that depends on the input."""

    def __init__(self, module: nn.Module, traced: fx.Graph, g: Graph, source: str, compact: bool) -> None:
        super().__init__(module, garbage_collect_values=False, graph=traced)
        self.g, self.source, self.compact = g, source, compact
        self.names: dict[fx.Node, str] = {}
        self.outputs: dict[str, Any] = {}

    def _operand(self, node: fx.Node) -> Any:
        if node in self.names:
            return self.names[node]
        value = self.env[node]
        if not isinstance(value, Tensor):
            return value
        if self.compact and value.numel() >= LARGE_CONSTANT:
            return self.g("Cast", layers.array(value).astype(np.float16), to=onnx.TensorProto.FLOAT)
        return layers.array(value)

    def _network(self, node: fx.Node) -> str:
        network, source = self.fetch_attr(str(node.target)), node.all_input_nodes[0]
        x = self.env[source]
        if not isinstance(network, Network):
            return MODULES[type(network)](self.g, network, self.names[source])
        if twins := [own for own in self.names if (own.op, own.target, own.args) == (node.op, node.target, node.args)]:
            return self.names[twins[0]]
        if not is_plain(network.layers, x):
            if isinstance(backbone := network.layers[0], Backbone) and backbone.traceable:
                return self.g.include(of_backbone(backbone), self.names[source])[0]
            return self.g.include(by_torch(network.layers, x), self.names[source])[0]
        whole, count = plan(network.layers, x), _means_only(node)
        shortened = layers.first_outputs(whole, count) if count else None
        return layers.write(self.g, self.names[source], shortened or whole, x.ndim == 2)

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "placeholder":
            self.names[node] = self.source
        elif node.op == "output":
            results: Any = node.args[0]
            for name, result in results.items():
                self.g("Identity", self.names[result], name=name)
                self.outputs[name] = value[name].shape[1:]
        elif node.op == "call_module":
            self.names[node] = self._network(node)
        elif isinstance(value, Tensor) and any(source in self.names for source in node.all_input_nodes):
            arguments, options = fx.node.map_arg((node.args, node.kwargs), self._operand)
            self.names[node] = OPERATIONS[node.target](self.g, *arguments, **options)
        return value


def _traced(module: nn.Module) -> fx.Graph | None:
    """None for a module that does anything that `operations` lacks."""
    try:
        traced = _Tracer().trace(module)
    except fx.proxy.TraceError:
        return None
    for node in traced.nodes:
        if node.op == "call_module" and not isinstance(module.get_submodule(str(node.target)), Network):
            return None
        if node.op in ("call_function", "call_method") and node.target not in (*OPERATIONS, *_ON_SHAPES):
            return None
    return traced


class _Outputs(nn.Module):
    """A module's dict of outputs as a tuple."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Any:
        return tuple(self.module(x).values())


def write(g: Graph, module: nn.Module, source: str, x: Tensor, compact: bool) -> dict[str, Any]:
    """Adds the module's outputs, a dict, to the graph under their names. Returns the shape of one sample of each.

    x is an example of the value `source`. The module's networks are on the reference backend. With `compact`, large
    constants outside the networks are stored as float16.
    """
    if traced := _traced(module):
        writer = _Writer(module, traced, g, source, compact)
        writer.run(x)
        return writer.outputs
    outputs = module(x)
    for name, value in zip(outputs, g.include(by_torch(_Outputs(module), x), source), strict=True):
        g("Identity", value, name=name)
    return {name: y.shape[1:] for name, y in outputs.items()}


def to_onnx(module: nn.Module, source: str, x: Tensor, metadata: Mapping[str, Any], compact: bool) -> onnx.ModelProto:
    """In the oldest opset that will do."""
    g = Graph()
    outputs = write(g, module, source, x, compact)
    if g.includes:
        g = Graph(EXPORTER_OPSET)
        write(g, module, source, x, compact)
    return g.model({source: x.shape[1:]}, outputs, metadata)


class _Embedding(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"embedding": self.backbone(x)}


@torch.no_grad()
def of_backbone(backbone: Backbone) -> onnx.ModelProto:
    """For one on the CPU that is `traceable`. It takes a small part of the time that torch.onnx.export would."""
    module, x = _Embedding(backbone), torch.zeros(1, 3, backbone.side, backbone.side)
    writer = _Writer(module, _Tracer().trace(module), Graph(EXPORTER_OPSET), "image", compact=False)
    writer.run(x)
    return writer.g.model({"image": x.shape[1:]}, writer.outputs, {})
