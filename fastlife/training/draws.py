"""Random numbers. Every piece of work seeds them from its own name, so no generator state is ever saved.

Counts are global: each rank draws the whole batch and keeps its shard, as if there were one process.
PyTorch has one random state for the whole process, so threads take turns at it.
"""

import contextlib
import hashlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from fastlife.training.distributed import shard, world


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


def reseed(device: torch.device, *key: object) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
    for generator in _generators(device):
        generator.manual_seed(seed)


class _Turn(threading.local):
    device: torch.device | None = None  # set while this thread has the random state
    found: list[Tensor]  # the state as its turn began


_turn = _Turn()
_in_use, _next_in_line = threading.Lock(), threading.Lock()


def _state(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in _generators(device)]


def _restore(device: torch.device, state: list[Tensor]) -> None:
    for generator, saved in zip(_generators(device), state, strict=True):
        generator.set_state(saved)


def _begin_turn(device: torch.device) -> None:
    with _next_in_line:  # without it, a thread that ends a turn could begin the next before a waiting one wakes
        _in_use.acquire()
    _turn.device, _turn.found = device, _state(device)


def _end_turn() -> None:
    if (device := _turn.device) is not None:
        _restore(device, _turn.found)
        _turn.device = None
        _in_use.release()


@contextlib.contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """The caller's random state comes back afterwards."""
    nested = _turn.device is not None
    with contextlib.ExitStack() as stack:
        if nested:
            stack.callback(_restore, device, _state(device))
        else:
            stack.callback(_end_turn)
            _begin_turn(device)
        reseed(device, *key)
        yield


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Within `seeded`, lets other threads and the user's own code draw. The sequence then goes on where it was."""
    if (device := _turn.device) is None:
        yield
        return
    own = _state(device)
    _end_turn()
    try:
        yield
    finally:
        _begin_turn(device)
        _restore(device, own)


def fresh_seed() -> int:
    """From the user's random state."""
    with contextlib.nullcontext() if _turn.device is not None else _in_use:
        return int(torch.randint(2**62, ()))


def normal(count: int, width: int, device: torch.device) -> Tensor:
    return shard(torch.randn(count, width, device=device))


def uniform(count: int, device: torch.device) -> Tensor:
    return shard(torch.rand(count, device=device))


def integers(count: int, below: int, device: torch.device) -> Tensor:
    return shard(torch.randint(below, (count,), device=device))


def normal_like(local: Tensor) -> Tensor:
    return shard(torch.randn(len(local) * world(), *local.shape[1:], device=local.device))


def uniform_like(local: Tensor) -> Tensor:
    return shard(torch.rand(len(local) * world(), *local.shape[1:], device=local.device))
