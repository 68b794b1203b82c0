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
from fastlife.ops.writes import Writes, storages

WEIGHTED = (layers.Convolution, layers.Dense)
# These may start a run.
OPENING = (*WEIGHTED, layers.GroupNorm, layers.Activation, layers.Pool, layers.MaxPool, layers.Upsample)


class Unwatched(Exception):
    """The module needs real tensors in PyTorch's own layout, for instance because it has a custom `Function`."""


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
        self.writes = Writes(module, (x, others))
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

    def release(self) -> None:
        """Makes real every deferred tensor that is still held: in the output, or anywhere else."""
        held = [tensor for reference in self.held if (tensor := reference()) is not None]
        self.held.clear()
        for tensor in reversed(held):
            tensor.computed()
        for tensor in held:
            tensor.become_real()

    def left_to_pytorch(self, origin: str, operation: str, reason: str, output: Any = ..., inputs: Any = ()) -> None:
        """`output` and `inputs` are the call's, where it has been made."""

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
        if not self.defer:
            return Node.of(_with_contiguous_gradient(x)).then(layer).compute(self.evaluate).contiguous()
        node = node.then(layer)
        if in_place:
            x.become(node)
            return x
        return self.deferred(node)

    def _require_deferrable(self, layer: Layer, x: Tensor, in_place: bool) -> None:
        if not self.defer and not isinstance(layer, WEIGHTED):
            raise NotPlain("the module needs real tensors, so nothing is fused")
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
        if self.defer and (written := calls.written(function, arguments, options)) is not None:
            self._before_changing(storages(written))
        if self.twice and function in calls.PIECEWISE_LINEAR and arguments and not options.get("return_indices"):
            result = derivatives.piecewise_linear(lambda x: function(x, *arguments[1:], **options), arguments[0])
        elif function is Tensor.view and not isinstance(arguments[-1], torch.dtype) and not options:
            result = Tensor.reshape(*arguments)  # a view where the layout, which may now be channels-last, allows one
        else:
            result = function(*arguments, **options)
        if function in calls.VIEW_OR_COPY:
            self.writes.note_view_or_copy(arguments[:1], result)
        self.only_layers = False
        self.left_to_pytorch(self.origin, getattr(function, "__name__", ""), reason, result, arguments)
        return result

    def _before_changing(self, changed: set[torch.UntypedStorage]) -> None:
        """Whatever still has to read this memory does."""
        for tensor in self.pending():
            *nodes, known = tensor.node.waiting()
            weights = [own for node in nodes if node.layer for own in _tensors(node.layer)]
            if changed & storages([known.value, *weights]):
                tensor.computed()
        if not self.writes.allow(changed):
            raise Unwatched

    def evaluate(self, run: list[Layer], x: Tensor) -> Tensor:
        y, rest = x, list(plain.simplified(run))
        while rest:
            y, count = self._first_layers(rest, y)
            del rest[:count]
        if all(layer.shares_memory for layer in run):
            self.writes.note_view_or_copy(x, y)
        return y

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
            self.left_to_pytorch(first.origin, first.operation, str(reason), y, x)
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


def _with_contiguous_gradient(x: Tensor) -> Tensor:
    """A custom `Function` that made `x` may take a view of its gradient."""
    if x.requires_grad and torch.is_grad_enabled():
        x = x.view_as(x)
        x.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    return x
