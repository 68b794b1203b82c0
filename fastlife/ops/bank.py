"""Many frozen networks of one shape, run in one pass with an expert index for each sample."""

import copy
import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fastlife.errors import InputError
from fastlife.ops import backends, network
from fastlife.ops.chain import Chain
from fastlife.ops.layers import NotPlain
from fastlife.ops.plain import Plan, Stage, to_nhwc


class ExpertBank:
    """`bank(z, expert)[i]` is `generators[expert[i]](z[i])`.

    The bank takes its own copy of the weights, in eval mode: later changes to the generators do not reach it.
    """

    def __init__(self, generators: Iterable[nn.Module], backend: str = "auto") -> None:
        self._generators = [_frozen_copy(generator) for generator in generators]
        self._backend = backend
        self._plans: dict[object, Plan | None] = {}  # by kind of input
        if not self._generators:
            raise InputError("an ExpertBank needs at least one generator")
        layouts = [(repr(g), [(t.shape, t.dtype, t.device) for t in g.state_dict().values()]) for g in self._generators]
        for position, layout in enumerate(layouts):
            if layout != layouts[0]:
                raise InputError(f"generator {position} differs from generator 0; all need the same layers and device")

    def __len__(self) -> int:
        return len(self._generators)

    def __call__(self, z: Tensor, expert: Tensor, backend: str | None = None) -> Tensor:
        """z [N, latent] and expert [N] int64, in any order, to [N, C, H, W]."""
        if z.ndim < 2 or expert.shape != z.shape[:1] or expert.dtype != torch.int64:
            raise InputError(
                f"z is {list(z.shape)}, expert {expert.dtype} {list(expert.shape)}; give [N, latent] and int64 [N]"
            )
        index = expert.cpu().numpy()
        if len(index) and not 0 <= index.min() <= index.max() < len(self):
            raise IndexError(
                f"expert indices run from {index.min()} to {index.max()}; the bank has 0 to {len(self) - 1}"
            )
        return self.unchecked(z, expert.to(z.device), backend)

    @torch.no_grad()
    def unchecked(self, z: Tensor, expert: Tensor, backend: str | None = None) -> Tensor:
        """The same for indices known to be valid. On the kernels it never waits for the device."""
        backend = backend or self._backend
        name = backends.choose(backend, z)
        plan = self._plan(z) if name != "reference" and len(z) else None
        if plan is None or (backend == "auto" and z.is_cpu and plan.favours_pytorch(len(z) // len(self))):
            return self._in_turn(z, expert, backend)
        chain = Chain(plan, name)
        return chain.leave(chain.forward(to_nhwc(z), expert.contiguous(), keep=False)[-1])

    @torch.no_grad()
    def is_plain(self, z: Tensor) -> bool:
        """Whether the generators are runs of plain layers for inputs like `z`, so that one pass takes them all."""
        return self._plan(z) is not None

    def _in_turn(self, z: Tensor, expert: Tensor, backend: str) -> Tensor:
        backends.note_fallback("the experts ran in turn, which asks the host for their groups")
        order, sizes = expert.argsort(stable=True), expert.bincount(minlength=len(self)).tolist()
        groups = zip(self._generators, z[order].split(sizes), strict=True)
        outputs = [network.forward(generator, rows, backend) for generator, rows in groups if len(rows) or not len(z)]
        if not isinstance(outputs[0], Tensor):
            raise InputError(f"a generator gives a {type(outputs[0]).__name__}; it must give one tensor")
        return torch.cat(outputs)[order.argsort()]

    def _plan(self, z: Tensor) -> Plan | None:
        key = (z.shape[1:], z.dtype, z.device)
        if key not in self._plans:
            try:
                self._plans[key] = _stacked([network.plan(generator, z) for generator in self._generators])
            except NotPlain:
                self._plans[key] = None
        return self._plans[key]


def _frozen_copy(generator: nn.Module) -> nn.Module:
    """Computed tensors, such as the weights that `nn.utils.weight_norm` leaves, are copied without their history."""
    network.require_module(generator)
    attributes = (value for part in generator.modules() for value in vars(part).values())
    computed = {id(own): own.detach().clone() for own in attributes if isinstance(own, Tensor) and not own.is_leaf}
    return copy.deepcopy(generator, computed).eval().requires_grad_(False)


def _stacked(plans: list[Plan]) -> Plan:
    def outline(plan: Plan) -> list[object]:
        return [dataclasses.replace(stage, weight=None, bias=stage.bias is None) for stage in plan.stages]  # type: ignore[arg-type]

    if any(outline(plan) != outline(plans[0]) for plan in plans):
        raise NotPlain("the generators differ in more than their weights")
    stages = [_stack(group) for group in zip(*(plan.stages for plan in plans), strict=True)]
    return dataclasses.replace(plans[0], stages=stages)


def _stack(stages: tuple[Stage, ...]) -> Stage:
    first, weight = stages[0], torch.cat([stage.weight for stage in stages])
    biases = [stage.bias for stage in stages if stage.bias is not None]
    up = first.up
    if not up and (*first.input[:2], *weight.shape[2:4], first.pad) == (1, 1, 1, 1, 0):
        up, weight = True, weight.transpose(1, 4)  # `up` reads a linear layer's weights in order
    if weight.is_cpu and weight.dtype == torch.float32:  # in huge pages, where the system has them
        weight = backends.kernels("cpp").empty(weight, weight.shape, weight.dtype).copy_(weight)
    weight = weight.contiguous()
    return dataclasses.replace(first, up=up, weight=weight, bias=torch.cat(biases) if biases else None)
