"""Watching a module as it runs, and deferring the calls that are layers.

The module's own code runs once on every call, with its branches, hooks and weight computations. Nothing is traced
ahead or cached, so nothing goes stale.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastlife.ops import backends, calls, derivatives, layers, plain
from fastlife.ops.chain import Chain
from fastlife.ops.deferred import Deferred, Node, computed, describes
from fastlife.ops.layers import Layer, NotPlain

WEIGHTED = (layers.Convolution, layers.Dense)
# These may start a run.
OPENING = (*WEIGHTED, layers.GroupNorm, layers.Activation, layers.Pool, layers.MaxPool, layers.Upsample)


class Unwatched(Exception):
    """The module has taken a deferred tensor where autograd would lose sight of it, as a custom `Function` does."""


def _autograd_state() -> tuple[bool, bool]:
    """Whether gradients are on, and whether checkpointing will run this code again, unwatched."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _tensors(layer: Layer) -> Iterator[Tensor]:
    return (value for value in vars(layer).values() if isinstance(value, Tensor))


def from_parameters(tensor: Tensor) -> bool:
    """Whether its gradient reaches nothing but parameters."""
    nodes, seen = [tensor.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if not node.next_functions and not isinstance(getattr(node, "variable", None), nn.Parameter):
                return False
            nodes += (following for following, _ in node.next_functions)
    return True


class Recorder(TorchFunctionMode):
    def __init__(
        self, backend: str, x: Tensor, automatic: bool = False, defer: bool = True, twice: bool = False
    ) -> None:
        """With `automatic`, PyTorch keeps the convolutions that it runs quicker. Without `defer`, the module sees only
        real tensors, and nothing is fused. With `twice`, the result's input gradient can be differentiated.
        """
        super().__init__()
        self.backend, self.device = backend, x.device
        self.automatic, self.defer, self.twice = automatic, defer, twice
        self.state = _autograd_state()
        self.held: list[weakref.ref[Deferred]] = []
        self.only_layers = True  # whether every call so far was a layer
        self.origin = ""  # the name of the running submodule, where that is followed

    def call(self, module: nn.Module, x: Tensor, others: list[Any]) -> Any:
        """The module's output, in which tensors may be deferred."""
        first = self.deferred(Node.of(x)) if self.defer and self._fits(x) else x
        with self:
            return module(first, *others)

    def deferred(self, node: Node) -> Deferred:
        tensor = Deferred(node, self.device, self.evaluate)
        self.held.append(weakref.ref(tensor))
        return tensor

    def pending(self) -> list[Deferred]:
        held = (reference() for reference in self.held)
        return [tensor for tensor in held if tensor is not None and tensor.node.value is None]

    def left_to_pytorch(self, origin: str, operation: str, reason: str, output: Any = ...) -> None:
        """`output` is the call's, where that has been computed."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if describes(function):
            return Deferred.__torch_function__(function, types, arguments, options)
        if _autograd_state() != self.state:
            if any(isinstance(leaf, Deferred) for leaf in tree_leaves((arguments, options))):
                raise Unwatched
            return self._in_pytorch(function, arguments, options, "it is in a custom Function, no_grad or a checkpoint")
        if function not in calls.READERS or not arguments:
            return self._in_pytorch(function, arguments, options, "no kernel has it")
        try:
            return self._as_layer(function, arguments, options)
        except NotPlain as reason:
            why = str(reason)
        return self._in_pytorch(function, arguments, options, why)

    def _fits(self, tensor: Any) -> bool:
        if isinstance(tensor, Deferred):
            return True
        usual = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        return usual and tensor.dtype == torch.float32 and tensor.device == self.device and tensor.numel() > 0

    def _as_layer(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        in_place = calls.written(function, arguments, options) is not None
        if function in (torch.add, Tensor.add) and _ends_openly(arguments[-1]) and not _ends_openly(arguments[0]):
            arguments = arguments[::-1]
        x, *others = arguments
        if not self._fits(x):
            raise NotPlain("its input is not a float32 tensor on this device")
        node = Node.of(x)
        others = [other.computed() if isinstance(other, Deferred) else other for other in others]
        layer = calls.read(function, node.size, tuple(others), options)
        if layer is None:
            return x
        self._require_deferrable(layer, x, in_place)
        layer.origin, layer.operation = self.origin, function.__name__
        node = node.then(layer)
        if not self.defer:
            return node.compute(self.evaluate).contiguous()
        if in_place:
            x.become(node)
            return x
        return self.deferred(node)

    def _require_deferrable(self, layer: Layer, x: Tensor, in_place: bool) -> None:
        if not self.defer and not isinstance(layer, WEIGHTED):
            raise NotPlain("the module has hooks or a custom Function, so nothing is fused")
        if not isinstance(x, Deferred) and not isinstance(layer, OPENING):
            raise NotPlain("it does not follow a convolution or a linear layer")
        if in_place and not (isinstance(x, Deferred) and x.node.replaceable):
            raise NotPlain("it changes a shared tensor in place")
        if not all(self._fits(tensor) and not isinstance(tensor, Deferred) for tensor in _tensors(layer)):
            raise NotPlain("its weights are not float32 tensors on this device")
        if isinstance(layer, layers.Convolution) and layer.groups > 1 and not self.twice:
            raise NotPlain("it has groups")  # in a penalty, it is in a chain only to avoid PyTorch's double backward
        if self.twice:
            if isinstance(layer, layers.GroupNorm) or (isinstance(layer, layers.Activation) and layer.name != "leaky"):
                raise NotPlain("a penalty needs its second derivative")
            if type(layer) is not layers.Add and not all(map(from_parameters, _tensors(layer))):
                raise NotPlain("its weights depend on the input")

    def _in_pytorch(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any], reason: str) -> Any:
        arguments, options = computed((arguments, options))
        if (written := calls.written(function, arguments, options)) is not None:
            self._compute_readers_of(written)
        if self.twice and function in calls.PIECEWISE_LINEAR and arguments and not options.get("return_indices"):
            result = derivatives.piecewise_linear(lambda x: function(x, *arguments[1:], **options), arguments[0])
        elif function is Tensor.view and not isinstance(arguments[-1], torch.dtype) and not options:
            result = Tensor.reshape(*arguments)  # a view where the layout, which may now be channels-last, allows one
        else:
            result = function(*arguments, **options)
        self.only_layers = False
        self.left_to_pytorch(self.origin, getattr(function, "__name__", ""), reason, result)
        return result

    def _compute_readers_of(self, written: Any) -> None:
        """Before memory changes, whatever still has to read it does."""
        changed = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(written) if isinstance(leaf, Tensor)}
        for tensor in self.pending():
            *nodes, known = tensor.node.waiting()
            inputs = [known.value, *(own for node in nodes if node.layer for own in _tensors(node.layer))]
            if any(own is not None and own.untyped_storage().data_ptr() in changed for own in inputs):
                tensor.computed()

    def evaluate(self, run: list[Layer], x: Tensor) -> Tensor:
        run = list(plain.simplified(run))
        while run:
            x, count = self._first_layers(run, x)
            del run[:count]
        return x

    def _first_layers(self, run: list[Layer], x: Tensor) -> tuple[Tensor, int]:
        """The output of as many layers as can run together, and their number."""
        first = run[0]
        if isinstance(first, layers.GroupNorm):
            fused = [own for own in run[1:2] if isinstance(own, layers.Activation) and own.name in ("leaky", "silu")]
            activation = fused[0] if fused else layers.Activation("leaky")
            return derivatives.group_norm(backends.kernels(self.backend), x, first, activation), 1 + len(fused)
        if isinstance(first, layers.MaxPool):
            return self._max_pool(first, x), 1
        try:
            plan, count = plain.longest_plan(run, x)
        except NotPlain as reason:
            y = self._alone(first)(x).float()
            self.left_to_pytorch(first.origin, first.operation, str(reason), y)
            return y, 1
        chain = self.chain(plan, len(x))
        for stage in chain.in_pytorch:
            why = "it has groups" if stage.groups > 1 else "PyTorch is quicker at this kernel size"
            self.left_to_pytorch(stage.origin, "convolution", why)
        if self.automatic and not self.twice and plan.favours_pytorch(len(x)):
            return functools.reduce(lambda value, layer: layer(value), run[:count], x).float(), count
        return derivatives.run_chain(chain, x, self.twice), count

    def _max_pool(self, layer: layers.MaxPool, x: Tensor) -> Tensor:
        (n, channels, *sides), kernels = layer.size(x.shape), backends.kernels(self.backend)
        out = kernels.empty(x, (n, *sides, channels), x.dtype)
        kernels.max_pool(plain.to_nhwc(x), out, layer.side, layer.stride, layer.pad)
        return out.permute(0, 3, 1, 2)

    def _alone(self, layer: Layer) -> Callable[[Tensor], Tensor]:
        if self.twice and isinstance(layer, (layers.Activation, layers.Pool)):
            return lambda x: derivatives.piecewise_linear(layer, x)
        return layer

    def chain(self, plan: plain.Plan, samples: int) -> Chain:
        return Chain(plan, self.backend, samples if self.automatic else 0)


def _ends_openly(x: Any) -> bool:
    """Whether a skip link could join the last layer."""
    return isinstance(x, Deferred) and isinstance(
        x.node.layer, (*WEIGHTED, layers.BatchNorm, layers.Shift, layers.Pool)
    )
