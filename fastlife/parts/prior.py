"""Where the student's latents really lie: a mixture of low-rank Gaussians for each label of each domain."""

import torch
from torch import Tensor, nn

from fastlife.nn import pad_to
from fastlife.parts.clusters import kmeans, nearest

COMPONENTS, RANK = 16, 16  # components an expert


class Prior(nn.Module):
    """A component's latent is mean + factor @ N(0, I) + noise * N(0, I)."""

    mode: Tensor  # [components] the first of the teacher's modes with its domain and label
    share: Tensor  # [components] within its mode
    mean: Tensor
    factor: Tensor
    noise: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mode", torch.empty(0, dtype=torch.int64))
        for name, shape in {"share": (0,), "mean": (0, 0), "factor": (0, 0, RANK), "noise": (0, 0)}.items():
            self.register_buffer(name, torch.empty(shape))

    def fit(self, latents: Tensor, modes: Tensor) -> None:
        """Replaces the components of the modes that occur. Both arguments are on the CPU."""
        fitted, present = [], modes.unique()
        for mode in present:
            rows = latents[modes == mode]
            cluster = nearest(rows, kmeans(rows, max(2, COMPONENTS // len(present))))
            for members in (rows[cluster == c] for c in cluster.unique()):
                covariance = members.T.cov(correction=0).view(rows.shape[1], -1)
                values, vectors = torch.linalg.eigh(covariance.double())
                factor = pad_to((vectors * values.clamp(min=0).sqrt())[:, -RANK:].float(), (rows.shape[1], RANK))
                noise = (covariance.diagonal() - factor.square().sum(1)).clamp(min=0).sqrt()
                fitted.append((mode, torch.tensor(len(members) / len(rows)), members.mean(0), factor, noise))
        keep = ~torch.isin(self.mode.cpu(), present)
        for (name, old), new in zip(
            list(self.named_buffers()), map(torch.stack, zip(*fitted, strict=True)), strict=True
        ):
            self.register_buffer(name, torch.cat([old.cpu()[keep], new]).to(old.device))

    def widen(self, width: int) -> None:
        """The latent has grown. The old components are zero in its new part."""
        self.mean, self.noise = (pad_to(old, (len(old), width)) for old in (self.mean, self.noise))
        self.factor = pad_to(self.factor, (len(self.factor), width, RANK))

    def probabilities(self, weights: Tensor, leaders: Tensor) -> Tensor:
        """[components] on the CPU, not normalised, from each mode's weight and leader."""
        return torch.zeros_like(weights).index_add_(0, leaders, weights)[self.mode.cpu()] * self.share.cpu()

    def sample(self, count: int, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Latents, and their modes."""
        chosen = torch.multinomial(probabilities, count, replacement=True).to(self.mean.device)
        latents = self.mean[chosen] + self.noise[chosen] * torch.randn(count, self.mean.shape[1], device=chosen.device)
        for component in chosen.unique():
            rows = (chosen == component).nonzero()[:, 0]
            latents[rows] += torch.randn(len(rows), RANK, device=chosen.device) @ self.factor[component].T
        return latents, self.mode[chosen]
