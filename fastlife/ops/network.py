"""Any module on the kernels: runs of the layers that they know are fused, and PyTorch does the rest."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map_only

from fastlife.errors import InputError
from fastlife.ops import backends, plain
from fastlife.ops.deferred import Deferred, Node
from fastlife.ops.layers import Layer, NotPlain
from fastlife.ops.recorder import Recorder

Inputs = Tensor | Sequence[Any]  # a batch, or a batch and the module's further arguments
_undeferrable: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def arguments(inputs: Inputs) -> tuple[Tensor, list[Any]]:
    x, *others = inputs if isinstance(inputs, (tuple, list)) and inputs else [inputs]
    if not isinstance(x, Tensor):
        raise InputError(f"the input is a {type(x).__name__}; give a tensor, or a tuple that starts with one")
    return x, others


def require_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"the network is a {type(module).__name__}; give an nn.Module")


class Survey:
    """What a module's parts say of how it can be watched."""

    def __init__(self, module: nn.Module) -> None:
        require_module(module)
        parts = list(module.modules())
        homes = {type(part).__module__ for part in parts}
        self.compiled = any(home.startswith(("torch.jit", "torch._dynamo")) for home in homes)
        self.compiled |= any(part._compiled_call_impl for part in parts)
        self.hooked = any(part._forward_hooks or part._backward_hooks or part._backward_pre_hooks for part in parts)
        if any(isinstance(part, LazyModuleMixin) for part in parts):  # a hook makes their weights on the first call
            self.hooked, parts = True, [part for part in parts if not isinstance(part, LazyModuleMixin)]
        self.standard = all(home.startswith(("torch.nn.", "fastlife.nn.")) for home in homes)
        self.standard &= not any(part._forward_pre_hooks for part in parts)
        self.own = self.standard and type(module).__module__.startswith("fastlife.nn.")  # whose code has no branches
        self.buffers = [own for part in parts if part.training for own in part._buffers.values() if own is not None]

    def backend(self, asked: str, x: Tensor) -> str:
        return backends.choose(asked, x, obstacle="the module is compiled" if self.compiled else None)


def watched[Result](
    module: nn.Module,
    survey: Survey,
    inputs: Inputs,
    start: Callable[[bool], Recorder],
    finish: Callable[[Recorder, Any], Result],
) -> Result:
    """finish(the recorder, the module's output). start(whether to defer) makes the recorder.

    A module that fails on deferred tensors gets its buffers back, and from then on sees only real ones.
    """
    x, others = arguments(inputs)
    if not survey.hooked and module not in _undeferrable:
        recorder, before = start(True), [buffer.clone() for buffer in survey.buffers]
        try:
            output = recorder.call(module, x, others)
        except Exception:  # an error of the module's own comes again below
            for buffer, values in zip(survey.buffers, before, strict=True):
                buffer.data.copy_(values)
        else:
            return finish(recorder, output)
    recorder = start(False)
    output = recorder.call(module, x, others)
    if not survey.hooked:
        _undeferrable.add(module)
    return finish(recorder, output)


def note_capture(survey: Survey, recorder: Recorder) -> None:
    if not (survey.own or (survey.standard and recorder.only_layers)):
        backends.note_fallback("the module runs code of its own, which a CUDA graph would not repeat")


def forward(module: nn.Module, x: Inputs, backend: str = "auto") -> Any:
    """`module(x)`, or `module(*x)`, on the kernels. It is differentiable once. Images come back channels-last."""
    (batch, others), survey = arguments(x), Survey(module)
    name = survey.backend(backend, batch)

    def finish(recorder: Recorder, output: Any) -> Any:
        recorder.release()
        note_capture(survey, recorder)
        return output

    if name == "reference":
        output = module(batch, *others)
    else:
        output = watched(module, survey, x, lambda defer: Recorder(name, batch, backend == "auto", defer), finish)
    if not torch.is_autocast_enabled(batch.device.type):
        return output
    return tree_map_only(Tensor, lambda y: _as_input(y, batch), output)


def _as_input(y: Tensor, x: Tensor) -> Tensor:
    """Takes back what autocast did to the dtype."""
    return y.to(x.dtype) if y.dtype == torch.get_autocast_dtype(x.device.type) and x.is_floating_point() else y


def whole_plan(output: Any, x: Tensor) -> plain.Plan:
    """Of an output that is one run of layers on `x`, none of which has been computed. Raises `NotPlain`."""
    *nodes, first = output.node.waiting() if isinstance(output, Deferred) else [Node((), None, None)]
    if first.value is not x:
        raise NotPlain("it is not one run of plain layers")
    return plain.whole_plan([node.layer for node in reversed(nodes) if node.layer], x)


class _Listener(Recorder):
    def evaluate(self, run: list[Layer], x: Tensor) -> Tensor:
        raise NotPlain("it is not one run of plain layers")


def plan(module: nn.Module, x: Tensor) -> plain.Plan:
    """How the whole of `module` runs as one list of stages, on any batch like `x`. Raises `NotPlain`."""
    survey, probe = Survey(module), x.new_zeros(2, *x.shape[1:])
    if survey.compiled or survey.hooked or x.dtype != torch.float32:
        raise NotPlain("it is compiled, has hooks, or is not float32")

    def listen() -> tuple[plain.Plan, bool]:
        listener = _Listener("reference", probe)
        try:
            return whole_plan(listener.call(module, probe, []), probe), listener.only_layers
        except Exception as error:  # the module's own errors show when it runs
            raise NotPlain(str(error)) from error

    found, only_layers = listen()
    if not only_layers and not _same_weights(found, listen()[0]):
        raise NotPlain("its weights or biases change from call to call, as noise does")
    return found


def _same_weights(first: plain.Plan, second: plain.Plan) -> bool:
    def operands(plan: plain.Plan) -> list[Tensor]:
        return [own for stage in plan.stages for own in (stage.weight, stage.bias) if own is not None]

    return all(map(torch.equal, operands(first), operands(second)))


def is_plain(module: nn.Module, x: Tensor) -> bool:
    try:
        plan(module, x)
    except NotPlain:
        return False
    return True
