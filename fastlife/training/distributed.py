"""Many processes training one learner. Without a process group, each function does the obvious thing."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from fastlife.errors import InputError
from fastlife.training.launch import is_launched

_alone = contextvars.ContextVar("alone", default=False)


def _grouped() -> bool:
    return dist.is_available() and dist.is_initialized() and not _alone.get()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, each rank does the whole of the work itself."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def world() -> int:
    return dist.get_world_size() if _grouped() else 1


def rank() -> int:
    return dist.get_rank() if world() > 1 else 0


@contextlib.contextmanager
def launched(device: torch.device) -> Iterator[None]:
    """Joins the group that torchrun describes in the environment, if there is one."""
    if not is_launched() or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    except BaseException:
        if device.type == "cuda" and dist.group.WORLD is not None:
            dist.group.WORLD.abort()  # the other ranks may never join the collectives that this one has queued
        raise
    finally:
        dist.destroy_process_group()


def shard(rows: Tensor) -> Tensor:
    """This rank's rows of a global batch."""
    if len(rows) % world():
        raise InputError(f"a batch of {len(rows)} does not divide among {world()} processes; raise the batch sizes")
    return rows[rank() :: world()].contiguous()


def average(tensor: Tensor) -> Tensor:
    """In place."""
    if _grouped():
        dist.all_reduce(tensor)
        tensor /= world()
    return tensor


def gather[T](value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


def agreed[T](value: T) -> T:
    """The first rank's value."""
    return gather(value)[0]


def require_same(value: object, problem: str) -> None:
    """Refuses, on every rank, a value that differs between ranks. `problem` says what that means, and the cure."""
    values = gather(value)
    if differing := [number for number, other in enumerate(values) if other != values[0]]:
        raise InputError(f"ranks 0 and {differing[0]} {problem}")


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Around work without collectives: one rank's error is raised on all, so that none is left waiting for it."""
    try:
        yield
    except (InputError, OSError) as error:
        gather(f"rank {rank()}: {error}")
        raise
    for message in filter(None, gather("")):
        raise InputError(message)
