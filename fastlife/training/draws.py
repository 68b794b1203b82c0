"""Random numbers. Every piece of work seeds them from its own name, so no generator state is ever saved.

Counts are global: each rank draws the whole batch and keeps its shard, as if there were one process.
"""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fastlife.training.distributed import shard, world


def reseed(device: torch.device, *key: object) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextlib.contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """The caller's random state comes back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(device, *key)
        yield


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
