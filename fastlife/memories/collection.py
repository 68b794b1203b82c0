"""A run's memories, by id. Growing adds one, and pruning drops one."""

from collections.abc import Callable, Iterator
from typing import cast

from torch import nn

from fastlife.memories.contents import Domain
from fastlife.memories.protocol import Memory
from fastlife.training.adam import Trainable


class Memories:
    def __init__(self, build: Callable[[int, Memory | None], Memory]) -> None:
        """build(id, the first memory) makes an empty one."""
        self.build = build
        self.modules = nn.ModuleDict()
        self.issued = 0  # ids so far; none is used twice

    def __iter__(self) -> Iterator[Memory]:
        return (cast(Memory, module) for module in self.modules.values())

    def __len__(self) -> int:
        return len(self.modules)

    def __getitem__(self, id: int) -> Memory:
        return cast(Memory, self.modules[str(id)])

    @property
    def ids(self) -> list[int]:
        return [memory.contents.id for memory in self]

    @property
    def domains(self) -> dict[int, Domain]:
        """By id, in order."""
        return dict(sorted((domain.id, domain) for memory in self for domain in memory.contents.domains))

    def holder(self, domain: Domain) -> Memory:
        return next(memory for memory in self if any(own is domain for own in memory.contents.domains))

    def next_cluster_id(self) -> int:
        return 1 + max((cluster.id for memory in self for cluster in memory.contents.clusters), default=-1)

    def put(self, memory: Memory) -> Memory:
        self.modules[str(memory.contents.id)] = cast(nn.Module, memory)
        return memory

    def put_empty(self, id: int) -> Memory:
        return self.put(self.build(id, next(iter(self), None)))

    def add(self) -> Domain:
        """A new memory. Returns its one domain, which has no images yet."""
        domain = Domain(self.issued)
        self.put_empty(domain.id).contents.domains.append(domain)
        self.issued += 1
        return domain

    def drop(self, memory: Memory) -> None:
        del self.modules[str(memory.contents.id)]

    def drop_optimisers(self, keeping: int) -> None:
        """Their moments are twice the size of the weights, and only matter to an expert that goes on learning."""
        for name, memory in self.modules.items():
            for module in memory.modules():
                if isinstance(module, Trainable) and name != str(keeping):
                    module.optimiser_states = {}
