"""What a memory holds, whatever its kind: its id, its domains with their tasks and signatures, and its clusters."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastlife.features.appearance import APPEARANCE
from fastlife.memories.echo import Echo
from fastlife.memories.translator import Translator
from fastlife.nn import Network, pad_to
from fastlife.nn.codes import CODE, code
from fastlife.ops import Moments
from fastlife.replay.table import Cluster
from fastlife.training.adam import Trainable


@dataclass
class Domain:
    """One kind of image. It has the id of the memory that was added for it, and keeps that id through merges."""

    id: int
    tasks: list[str] = field(default_factory=list)  # the names of those that it has learnt
    signature: dict[str, Moments] = field(default_factory=dict)  # of their real images, by extractor
    images: int = 0
    steps: int = 0  # counted in a stream only

    def add_signature(self, signature: Mapping[str, Moments]) -> None:
        for name, moments in signature.items():
            self.signature[name] = self.signature[name] + moments if name in self.signature else moments


def _codes(indices: range, conditional: bool) -> Tensor:
    """A generator that is not conditional gets one code for all."""
    return torch.stack([code(index if conditional else 0) for index in indices])


class Contents(Trainable):
    """The buffers have a row for each cluster."""

    codes: Tensor
    centres: Tensor  # its mean appearance
    latents: Tensor  # its mean latent, as the echo reads it

    def __init__(self, id: int, latent: int, backend: str) -> None:
        super().__init__(backend)
        self.id = id
        self.domains: list[Domain] = []
        self.clusters: list[Cluster] = []
        for name, width in {"codes": CODE, "centres": APPEARANCE, "latents": latent}.items():
            self.register_buffer(name, torch.empty(0, width))
        self.echo: Echo | None = None
        self.solver: Network | None = None  # a classifier of its own labels (eq. 5.14)
        self.translator: Translator | None = None

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(name for domain in self.domains for name in domain.tasks))

    def positions(self, domain: Domain, rare: bool = False) -> dict[str | None, list[int]]:
        """Of the domain's clusters, by label."""
        found: dict[str | None, list[int]] = {}
        for position, cluster in enumerate(self.clusters):
            if (cluster.domain, cluster.rare) == (domain.id, rare):
                found.setdefault(cluster.label, []).append(position)
        return found

    def new_codes(self, count: int, conditional: bool) -> Tensor:
        """For clusters about to be added."""
        taken = sum(not cluster.rare for cluster in self.clusters)
        return _codes(range(taken, taken + count), conditional)

    def add(self, clusters: Sequence[Cluster], codes: Tensor, centres: Tensor) -> list[int]:
        """Returns their positions."""
        self.clusters += clusters
        self.codes = torch.cat([self.codes, codes.to(self.codes)])
        self.centres = torch.cat([self.centres, centres.to(self.centres)])
        self.latents = pad_to(self.latents, (len(self.clusters), self.latents.shape[1]))
        return list(range(len(self.clusters) - len(clusters), len(self.clusters)))

    def absorb(self, other: "Contents", conditional: bool) -> None:
        """Takes over the other's domains, which this memory has yet to learn."""
        codes, drawable = other.codes.clone(), [not cluster.rare for cluster in other.clusters]
        codes[drawable] = self.new_codes(sum(drawable), conditional).to(codes)
        self.add(other.clusters, codes, other.centres)
        self.latents[-len(other.clusters) :] = other.latents
        self.domains += other.domains

    def drop_clusters(self, goes: Callable[[Cluster], bool]) -> None:
        """A domain goes too, once it has nothing left to draw."""
        drawable = {cluster.domain for cluster in self.clusters if not cluster.rare and not goes(cluster)}
        kept = [cluster.domain in drawable and not goes(cluster) for cluster in self.clusters]
        self.clusters = list(itertools.compress(self.clusters, kept))
        self.codes, self.centres, self.latents = self.codes[kept], self.centres[kept], self.latents[kept]
        self.domains = [domain for domain in self.domains if domain.id in drawable]

    def renew_codes(self, conditional: bool) -> None:
        """After clusters have been dropped, so that `new_codes` repeats none. The generator has yet to learn them."""
        drawable = [not cluster.rare for cluster in self.clusters]
        self.codes = self.codes.clone()
        self.codes[drawable] = _codes(range(sum(drawable)), conditional).to(self.codes)

    def renumber(self, offset: int, cluster_offset: int) -> None:
        self.id += offset
        for domain in self.domains:
            domain.id += offset
        for cluster in self.clusters:
            cluster.id += cluster_offset
            cluster.domain += offset

    def describe(self) -> dict[str, Any]:
        counts = [{name: moments.count for name, moments in domain.signature.items()} for domain in self.domains]
        return {
            "id": self.id,
            "domains": [vars(domain) | {"signature": own} for domain, own in zip(self.domains, counts, strict=True)],
            "clusters": [dataclasses.asdict(cluster) for cluster in self.clusters],
            "echo": self.echo is not None,
            "translator": self.translator is not None,
        }

    def signature_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for domain in self.domains:
            for name, moments in domain.signature.items():
                yield f"{domain.id}.{name}.mean", moments.mean
                yield f"{domain.id}.{name}.scatter", moments.scatter

    def restore(self, description: Mapping[str, Any], signatures: Mapping[str, Tensor]) -> None:
        """The domains and clusters of `describe`, with the tensors of `signature_tensors`."""
        self.clusters = [Cluster(**cluster) for cluster in description["clusters"]]
        for domain in description["domains"]:
            signature = {
                name: Moments(count, *(signatures[f"{domain['id']}.{name}.{part}"] for part in ("mean", "scatter")))
                for name, count in domain["signature"].items()
            }
            self.domains.append(Domain(**domain | {"signature": signature}))
