"""Where the student's latents really lie: a mixture of Gaussians for each label of each domain."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastlife.features.kmeans import kmeans, nearest
from fastlife.nn import pad_to
from fastlife.nn.gaussian import Gaussian
from fastlife.replay.table import Table

CLUSTERS = 16  # an expert
BANDWIDTH = 0.38  # a kernel's deviation, as a share of its label's


class Components(NamedTuple):
    """Of one label in one domain. A latent is mean + factor @ N(0, I) + noise * N(0, I)."""

    share: Tensor  # [components]
    mean: Tensor  # [components, width]
    factor: Tensor  # [components, width, rank]
    noise: Tensor  # [components, width]


def _clustered(latents: Tensor, count: int, rank: int) -> Iterator[Components]:
    """A low-rank Gaussian for each of so many clusters."""
    cluster = nearest(latents, kmeans(latents, count))
    for members in (latents[cluster == number] for number in cluster.unique()):
        gaussian, share = Gaussian.fit(members), torch.tensor([len(members) / len(latents)])
        factor, noise = gaussian.low_rank(rank)
        yield Components(share, gaussian.means.float(), factor[None], noise[None])


def _kernels(latents: Tensor) -> Components:
    """A kernel density. The centres move towards their mean, so that the variances stay (Liu and West, 2001)."""
    deviation, mean = torch.std_mean(latents, 0, correction=0)
    centres = mean.lerp(latents, (1 - BANDWIDTH**2) ** 0.5)
    shares, no_factor = torch.full((len(latents),), 1 / len(latents)), latents.new_zeros(*latents.shape, 0)
    return Components(shares, centres, no_factor, (BANDWIDTH * deviation).expand_as(latents))


class Prior(nn.Module):
    """The `Components` of all labels and domains, one after another."""

    cluster: Tensor  # [components] the id of a cluster with its domain and label
    share: Tensor  # [components] among those of that domain and label
    mean: Tensor
    factor: Tensor
    noise: Tensor

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.register_buffer("cluster", torch.empty(0, dtype=torch.int64))
        for name, shape in {"share": (0,), "mean": (0, 0), "factor": (0, 0, rank), "noise": (0, 0)}.items():
            self.register_buffer(name, torch.empty(shape))

    def fit(self, latents: Tensor, rows: Tensor, table: Table, kernels: bool = False) -> None:
        """Replaces the components of the domains and labels that occur.

        With `kernels` it keeps every latent, so they must be those of generated images.
        """
        latents, ids = latents.cpu(), table.id[table.groups()[rows.cpu()]]
        present, width = ids.unique(), latents.shape[1]
        self.widen(width)
        self.keep(table.id[~torch.isin(table.id, present)])
        fitted = []
        for cluster in present:
            own = latents[ids == cluster]
            parts = [_kernels(own)] if kernels else _clustered(own, max(2, CLUSTERS // len(present)), self.rank)
            fitted += [(cluster.expand(len(part.share)), *part) for part in parts]
        new = dict(zip(("cluster", *Components._fields), map(torch.cat, zip(*fitted, strict=True)), strict=True))
        self._append(new)

    def _append(self, new: dict[str, Tensor]) -> None:
        rank = max(factor.shape[2] for factor in (self.factor, new["factor"]) if len(factor))
        self.factor, new["factor"] = (
            pad_to(own, (*own.shape[:2], rank)) for own in (self.factor[..., :rank], new["factor"])
        )
        for name, old in list(self.named_buffers()):
            self.register_buffer(name, torch.cat([old, new[name].to(old.device)]))

    def keep(self, ids: Tensor) -> None:
        """Drops the components of all other clusters."""
        kept = torch.isin(self.cluster, ids.to(self.cluster.device))
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer[kept])

    def widen(self, width: int) -> None:
        """The latent has grown. The old components are zero in its new part."""
        self.mean, self.noise = (pad_to(old, (len(old), width)) for old in (self.mean, self.noise))
        self.factor = pad_to(self.factor, (len(self.factor), width, self.factor.shape[2]))

    def probabilities(self, weights: Tensor, table: Table) -> Tensor:
        """[components] on the CPU, not normalised, from the weight of each row of the table."""
        groups = table.groups()
        totals = torch.zeros_like(weights).index_add_(0, groups, weights)
        return totals[groups[table.rows(self.cluster)]] * self.share.cpu()

    def reshare(self, masses: Tensor, table: Table) -> None:
        """After labels have been joined: each component's share follows its mass [components] from before."""
        groups = table.groups()[table.rows(self.cluster)]
        totals = masses.new_zeros(len(table)).index_add_(0, groups, masses)
        self.share = (masses / totals[groups]).nan_to_num().to(self.share)
        self.cluster = table.id[groups].to(self.cluster)

    def sample(self, count: int, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Latents, and their clusters' ids."""
        chosen = torch.multinomial(probabilities, count, replacement=True).to(self.mean.device)
        latents = self.mean[chosen] + self.noise[chosen] * torch.randn(count, self.mean.shape[1], device=chosen.device)
        rank = self.factor.shape[2]
        for component in chosen.unique() if rank else ():
            rows = (chosen == component).nonzero()[:, 0]
            latents[rows] += torch.randn(len(rows), rank, device=chosen.device) @ self.factor[component].T
        return latents, self.cluster[chosen]
