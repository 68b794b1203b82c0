"""Adam and weight averaging on one flat buffer: one kernel and one all-reduce an update."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from fastlife.nn import pad_to
from fastlife.ops import backends
from fastlife.training import distributed


def _flat(tensor: Tensor) -> Tensor:
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).reshape(-1)


class Adam:
    """The parameters live in its buffer from construction until `release`.

    With `beside`, it is a second optimiser of the parameters of that one, with moments of its own.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        rate: float,
        betas: tuple[float, float],
        backend: str,
        beside: "Adam | None" = None,
    ) -> None:
        # Odd sizes go last, so that the large tensors stay aligned.
        self.names = sorted(parameters, key=lambda name: parameters[name].numel() % 16 != 0)
        self.parameters = [parameters[name] for name in self.names]
        self.rate, self.betas, self.count = rate, betas, 0
        if beside is None:
            self.weights = torch.cat([_flat(p.detach()) for p in self.parameters]).repeat(2, 1)  # live, average
            for parameter, view in zip(self.parameters, self._views(self.weights[0]), strict=True):
                parameter.data = view
        else:
            self.weights = beside.weights
        self.moments = torch.zeros_like(self.weights)
        self.gradient = torch.empty_like(self.weights[0])
        self.rates = self.weights.new_zeros(3)  # the loop fills these from `schedule`
        self.kernels = backends.kernels(backends.choose(backend, self.weights))

    def _views(self, flat: Tensor) -> Iterator[Tensor]:
        for p, part in zip(self.parameters, flat.split([p.numel() for p in self.parameters]), strict=True):
            yield part.view(p.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2) if p.ndim == 4 else part.view(p.shape)

    def schedule(self, scale: Tensor, averaging: Tensor) -> Tensor:
        """[steps, 3] the rates of each coming step, from the learning rate's scale and the average's share."""
        t = self.count + 1 + torch.arange(len(scale), dtype=torch.float64)
        first, second = 1 - self.betas[0] ** t, (1 - self.betas[1] ** t).sqrt()
        return torch.stack([self.rate * scale * second / first, 1e-8 * second, averaging], 1).float()

    def minimise(self, output: Tensor, output_gradient: Tensor | None = None) -> None:
        self.apply(torch.autograd.grad(output, self.parameters, output_gradient, materialize_grads=True))

    def apply(self, gradients: Sequence[Tensor]) -> None:
        torch.cat([_flat(gradient) for gradient in gradients], out=self.gradient)
        self.kernels.adam(self.weights, self.moments, distributed.average(self.gradient), self.rates, self.betas)

    def state(self) -> dict[str, Tensor]:
        """The moments by parameter, each [2, *its shape], and the count of updates."""
        pairs = zip(self.names, self._views(self.moments[0]), self._views(self.moments[1]), strict=True)
        return {name: torch.stack(both) for name, *both in pairs} | {"count": torch.tensor(self.count)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Parameters that have grown since keep the moments of their older part."""
        self.count = int(state.get("count", 0))
        for row in (0, 1):
            for name, view in zip(self.names, self._views(self.moments[row]), strict=True):
                if name in state:
                    view.copy_(pad_to(state[name][row], view.shape))

    def release(self) -> None:
        """Gives the parameters their own memory again, holding the averaged weights."""
        for parameter, view in zip(self.parameters, self._views(self.weights[1]), strict=True):
            parameter.data = view.clone()
