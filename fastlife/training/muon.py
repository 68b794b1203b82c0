"""Muon (Jordan et al., 2024): momentum, with each weight matrix's update made orthogonal."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fastlife.training import distributed
from fastlife.training.adam import Adam, Trainable

MOMENTUM = 0.95
NARROWEST = 16  # of the matrices that it moves
QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # of Newton and Schulz's method


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def hidden_weights(networks: Iterable[nn.Module], narrowest: int = NARROWEST) -> set[Tensor]:
    """Those that suit Muon. The layers next to an image have too few channels."""
    weights = (p for network in networks for p in network.parameters() if p.requires_grad)
    return {p for p in weights if p.ndim > 1 and min(p.shape[:2]) >= narrowest}


class Muon(Adam):
    """For the weights of hidden layers, each as a matrix with a row for each of its first axis."""

    def __init__(
        self, owner: Trainable, name: str, networks: Iterable[nn.Module], rate: float, weights: Iterable[Tensor]
    ) -> None:
        super().__init__(owner, name, networks, rate, among=weights)
        self.shapes = [(len(weight), weight[0].numel()) for weight in self.parameters]

    def schedule(self, scale: Tensor, averaging: Tensor) -> Tensor:
        return torch.stack([self.rate * scale, torch.zeros_like(scale), averaging], 1).float()

    @torch.no_grad()
    def apply(self, gradients: Sequence[Tensor]) -> None:
        torch.cat(self._flat(gradients), out=self.gradient)
        gradient, (live, average), (rate, _, averaging) = distributed.average(self.gradient), self.weights, self.rates
        ahead = gradient.lerp(self.moments[0].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)  # Nesterov's
        start = 0
        for (rows, columns), alike in itertools.groupby(self.shapes):
            span = slice(start, start + rows * columns * len(list(alike)))
            update = orthogonalised(ahead[span].view(-1, rows, columns))
            live[span].view_as(update).addcmul_(update, rate, value=-(max(1, rows / columns) ** 0.5))
            start = span.stop
        average.lerp_(live, averaging)
