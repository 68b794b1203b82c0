"""Which changes in place a module may make while its layers are deferred."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._pytree import tree_leaves


def storages(tree: Any) -> set[UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


class Writes:
    """Two kinds of memory must not change.

    Deferred images are channels-last, so a reshape may be a copy where PyTorch's would be a view, or the reverse. A
    change to either side would then reach the wrong tensors. And the module may have to start again on real tensors,
    so it must not have changed what outlives the call. Only the buffers of parts in training mode are put back.
    """

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        self.module, self.inputs = module, inputs
        self.reshaped: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def note_view_or_copy(self, source: Any, result: Any) -> None:
        self.reshaped.update(storages((source, result)))

    @functools.cached_property
    def lasting(self) -> set[UntypedStorage]:
        buffers = [own for part in self.module.modules() if not part.training for own in part.buffers(recurse=False)]
        return storages([self.inputs, *self.module.parameters(), *buffers])

    def allow(self, changed: set[UntypedStorage]) -> bool:
        return not any(storage in self.reshaped or storage in self.lasting for storage in changed)
