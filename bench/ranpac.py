"""RanPAC's head, from its description: frozen random ReLU features, and ridge regression on their sums."""

import torch
import torch.nn.functional as F


class RanPac:
    def __init__(self, features: torch.Tensor, labels: torch.Tensor, units: int = 5000) -> None:
        """The ridge is chosen on a fifth of the training images."""
        generator = torch.Generator().manual_seed(0)
        self.projection = torch.randn(features.shape[1], units, generator=generator)
        held_out = torch.rand(len(features), generator=generator) < 0.2
        targets = F.one_hot(labels).float()
        gram, products = self._sums(features[~held_out], targets[~held_out])
        hidden = self._hidden(features[held_out])

        def solve(ridge: float) -> torch.Tensor:
            return torch.cholesky_solve(products, torch.linalg.cholesky(gram + ridge * torch.eye(units)))

        ridges = [float(gram.diagonal().mean()) * 10**power for power in (-1, 0, 1, 2)]
        ridge = min(ridges, key=lambda own: F.mse_loss(hidden @ solve(own), targets[held_out]))
        more = self._sums(features[held_out], targets[held_out])
        gram, products = gram + more[0], products + more[1]
        self.weights = solve(ridge)

    def _hidden(self, features: torch.Tensor) -> torch.Tensor:
        return (features @ self.projection).relu()

    def _sums(self, features: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gram = products = 0
        for x, y in zip(features.split(4096), targets.split(4096), strict=True):
            hidden = self._hidden(x)
            gram, products = gram + hidden.T @ hidden, products + hidden.T @ y
        return gram, products

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return (self._hidden(features) @ self.weights).argmax(1)
