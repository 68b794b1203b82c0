"""Which parts of a module the kernels leave to PyTorch, and why."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastlife.ops import backends, network
from fastlife.ops.recorder import Recorder, from_parameters
from fastlife.ops.writes import storages


class Fallback(NamedTuple):
    module: str  # as `named_modules` has it
    operation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.module or 'the module'}: {self.operation}, because {self.reason}"


class _Reporter(Recorder):
    def __init__(self, backend: str, x: Tensor, automatic: bool, defer: bool, twice: bool) -> None:
        super().__init__(backend, x, automatic, defer, twice)
        self.found: list[Fallback] = []

    def left_to_pytorch(self, origin: str, operation: str, reason: str, output: Any = ..., inputs: Any = ()) -> None:
        """Views of the inputs cost nothing, and the work on weights is no layer."""
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        made = [own for own in tensors if not (own._is_view() and storages(own) <= storages(inputs))]
        if output is ... or not all(map(from_parameters, made)):
            self.found.append(Fallback(origin, operation.strip("_"), reason))

    def call(self, module: nn.Module, x: Tensor, others: list[Any]) -> Any:
        with self._following(module):
            return super().call(module, x, others)

    @contextlib.contextmanager
    def _following(self, module: nn.Module) -> Iterator[None]:
        """Keeps `origin` at the name of the part that is running."""
        names, stack = {part: name for name, part in module.named_modules()}, [""]

        def enter(part: nn.Module, *_: Any) -> None:
            stack.append(names[part])
            self.origin = stack[-1]

        def leave(*_: Any) -> None:
            stack.pop()
            self.origin = stack[-1]

        with contextlib.ExitStack() as hooks:
            for part in names:
                hooks.enter_context(part.register_forward_pre_hook(enter))
                hooks.enter_context(part.register_forward_hook(leave))
            yield


def _marked(x: Tensor) -> Tensor:
    """A copy, so that autograd shows which values come from it."""
    return x.detach().clone().requires_grad_(x.is_floating_point()).clone()


def explain(module: nn.Module, x: network.Inputs, backend: str = "auto", penalty: bool = False) -> list[Fallback]:
    """What `forward` leaves to PyTorch on this batch or, with `penalty`, what the penalties do.

    It runs the module once, and puts its buffers and the random state back.
    """
    (batch, others), survey = network.arguments(x), network.Survey(module)
    with backends.record_fallbacks() as reasons:
        name = survey.backend(backend, batch)
    if name == "reference":
        return [Fallback("", "everything", next(iter(reasons), "the reference backend was asked for"))]

    def finish(recorder: Any, output: Any) -> list[Fallback]:
        recorder.release()
        return list(dict.fromkeys(recorder.found))

    before = [buffer.clone() for buffer in survey.buffers]
    with torch.inference_mode(False), torch.random.fork_rng([batch.device] if batch.is_cuda else []):
        found = network.watched(
            module,
            survey,
            tree_map_only(Tensor, _marked, (batch, *others)),
            lambda defer: _Reporter(name, batch, backend == "auto", defer, penalty),
            finish,
        )
    for buffer, values in zip(survey.buffers, before, strict=True):
        buffer.data.copy_(values)
    return found
