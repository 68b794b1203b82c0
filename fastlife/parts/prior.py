"""The distribution that the student's latents really have: a mixture of low-rank Gaussians for each mode."""

import torch
from torch import Tensor, nn

from fastlife.nn import pad_to

COMPONENTS, RANK = 16, 16  # components an expert


def kmeans(x: Tensor, k: int) -> Tensor:
    """[n] each row's cluster. The rows come in random order, so the first ones start it."""
    centres = x[:k]
    for _ in range(15):
        cluster = (centres.square().sum(1) - 2 * x @ centres.T).argmin(1)
        members = nn.functional.one_hot(cluster, len(centres)).T.to(x.dtype)
        centres = members @ x / members.sum(1, keepdim=True).clamp(min=1)
    return cluster


class Prior(nn.Module):
    """A component's latent is mean + factor @ N(0, I) + noise * N(0, I)."""

    mode: Tensor  # [components] the teacher's mode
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
            cluster = kmeans(rows, max(1, min(len(rows) // 100, max(2, COMPONENTS // len(present)))))
            for members in (rows[cluster == c] for c in cluster.unique()):
                covariance = members.T.cov(correction=0).view(rows.shape[1], -1)
                values, vectors = torch.linalg.eigh(covariance.double())
                factor = pad_to((vectors * values.clamp(min=0).sqrt())[:, -RANK:].float(), (rows.shape[1], RANK))
                noise = (covariance.diagonal() - factor.square().sum(1)).clamp(min=0).sqrt()
                fitted.append((mode, torch.tensor(len(members) / len(rows)), members.mean(0), factor, noise))
        keep = ~torch.isin(self.mode.cpu(), present)
        for (name, old), new in zip(list(self.named_buffers()), map(torch.stack, zip(*fitted, strict=True)), strict=True):
            kept = pad_to(old.cpu()[keep], (int(keep.sum()), *new.shape[1:]))  # the latent may have grown
            self.register_buffer(name, torch.cat([kept, new]).to(old.device))

    def probabilities(self, mode_weights: Tensor) -> Tensor:
        """[components] on the CPU, not normalised."""
        return mode_weights[self.mode.cpu()] * self.share.cpu()

    def sample(self, count: int, probabilities: Tensor) -> Tensor:
        chosen = torch.multinomial(probabilities, count, replacement=True).to(self.mean.device)
        mean, factor = self.mean[chosen], self.factor[chosen]
        return mean + (factor * torch.randn_like(factor[:, :1])).sum(2) + self.noise[chosen] * torch.randn_like(mean)
