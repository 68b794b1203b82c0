"""Tensors whose values are computed only when something reads them, so that the layers behind them can be fused."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastlife.ops.layers import Layer, Size

Evaluate = Callable[[list[Layer], Tensor], Tensor]  # runs layers on an input


class Node:
    """A value: known, or else a layer's output for another node."""

    def __init__(self, size: Size, parent: "Node | None", layer: Layer | None, value: Tensor | None = None) -> None:
        self.size, self.parent, self.layer, self.value = size, parent, layer, value
        self.children = 0
        self.tensor: Callable[[], Deferred | None] = lambda: None  # what the module holds of it, while it does

    @classmethod
    def of(cls, x: Tensor) -> "Node":
        return x.node if isinstance(x, Deferred) else cls(tuple(x.shape), None, None, x)

    def then(self, layer: Layer) -> "Node":
        child = Node(layer.size(self.size), self, layer)
        self.children += 1
        return child

    @property
    def shared(self) -> bool:
        """Whether anything but its one child may read it."""
        return self.children > 1 or self.tensor() is not None

    @property
    def replaceable(self) -> bool:
        """Whether a change in place can be recorded as a new value, since nothing else would see it."""
        node = self
        while node.layer is not None and node.layer.shares_memory:
            assert node.parent is not None
            node = node.parent
            if node.shared:
                return False
        return node.value is None and self.children == 0

    def waiting(self) -> Iterator["Node"]:
        """It and its ancestors, back to the first whose value is known, which comes last."""
        node = self
        while node.value is None:
            yield node
            assert node.parent is not None
            node = node.parent
        yield node

    def compute(self, evaluate: Evaluate) -> Tensor:
        """Each run of layers between shared values is evaluated together."""
        known, *nodes = reversed(list(self.waiting()))
        x, run = known.value, []
        assert x is not None
        for node in nodes:
            assert node.layer is not None
            run.append(node.layer)
            if node is self or node.shared:
                x, run = evaluate(run, x), []
                node.value, node.parent, node.layer = x, None, None
        return x


# These need no values.
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


class Deferred(Tensor):
    """What a module holds in place of a layer's output. Any use but a further layer computes it."""

    node: Node
    evaluate: Evaluate

    def __new__(cls, node: Node, device: torch.device, evaluate: Evaluate) -> "Deferred":
        tensor = Tensor._make_wrapper_subclass(cls, node.size, dtype=torch.float32, device=device)
        tensor.evaluate = evaluate
        tensor.become(node)
        return tensor

    def become(self, node: Node) -> None:
        if hasattr(self, "node"):
            self.node.tensor = lambda: None
        self.node, node.tensor = node, weakref.ref(self)

    def computed(self) -> Tensor:
        return self.node.compute(self.evaluate)

    def become_real(self) -> None:
        """Turns this very object into an ordinary tensor."""
        value = self.computed()
        self.node.tensor = lambda: None
        with torch._C.DisableTorchFunctionSubclass():
            torch.utils.swap_tensors(self, value.view_as(value))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if describes(function):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options or {})
        arguments, options = computed((arguments, options or {}))
        return function(*arguments, **options)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"compiled code called {function} on a value that is not computed yet")


def describes(function: Any) -> bool:
    return function in _DESCRIPTIONS


def computed(tree: Any) -> Any:
    """With real tensors in place of the deferred ones."""
    return tree_map_only(Deferred, Deferred.computed, tree)
