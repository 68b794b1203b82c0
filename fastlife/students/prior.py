"""Where the student's latents really lie: a mixture of low-rank Gaussians for each label of each domain."""

import torch
from torch import Tensor, nn

from fastlife.features.kmeans import kmeans, nearest
from fastlife.nn import pad_to
from fastlife.nn.gaussian import Gaussian
from fastlife.replay.table import Table

COMPONENTS = 16  # an expert


class Prior(nn.Module):
    """A component's latent is mean + factor @ N(0, I) + noise * N(0, I)."""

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

    def fit(self, latents: Tensor, rows: Tensor, table: Table) -> None:
        """Replaces the components of the domains and labels that occur."""
        latents, ids = latents.cpu(), table.id[table.groups()[rows.cpu()]]
        present, fitted = ids.unique(), []
        for cluster in present:
            own = latents[ids == cluster]
            component = nearest(own, kmeans(own, max(2, COMPONENTS // len(present))))
            for members in (own[component == number] for number in component.unique()):
                gaussian, share = Gaussian.fit(members), torch.tensor(len(members) / len(own))
                fitted.append((cluster, share, gaussian.means[0].float(), *gaussian.low_rank(self.rank)))
        self.widen(latents.shape[1])
        self.keep(table.id[~torch.isin(table.id, present)])
        for (name, old), new in zip(list(self.named_buffers()), zip(*fitted, strict=True), strict=True):
            self.register_buffer(name, torch.cat([old, torch.stack(new).to(old.device)]))

    def keep(self, ids: Tensor) -> None:
        """Drops the components of all other clusters."""
        kept = torch.isin(self.cluster, ids.to(self.cluster.device))
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer[kept])

    def widen(self, width: int) -> None:
        """The latent has grown. The old components are zero in its new part."""
        self.mean, self.noise = (pad_to(old, (len(old), width)) for old in (self.mean, self.noise))
        self.factor = pad_to(self.factor, (len(self.factor), width, self.rank))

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
        for component in chosen.unique():
            rows = (chosen == component).nonzero()[:, 0]
            latents[rows] += torch.randn(len(rows), self.rank, device=chosen.device) @ self.factor[component].T
        return latents, self.cluster[chosen]
