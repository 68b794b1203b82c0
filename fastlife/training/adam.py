"""Adam and weight averaging on one flat buffer: one kernel and one all-reduce an update."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fastlife.nn import pad_to
from fastlife.ops import backends
from fastlife.training import distributed

BETAS = (0.9, 0.999)


class Trainable(nn.Module):
    """Owns networks, and keeps their optimisers' moments from one task to the next."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.optimiser_states: dict[str, dict[str, Tensor]] = {}


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


class Adam:
    """It goes on from where its owner's last optimiser of this name stopped.

    From `start` to `finish`, its networks are in training mode and their parameters live in its buffer.
    With `sharing`, it is a second optimiser of the parameters of that one, with moments of its own.
    With `among`, it moves only those of the networks' parameters.
    """

    def __init__(
        self,
        owner: Trainable,
        name: str,
        networks: Iterable[nn.Module],
        rate: float,
        betas: tuple[float, float] = BETAS,
        sharing: "Adam | None" = None,
        among: Iterable[Tensor] | None = None,
    ) -> None:
        self.owner, self.name, self.networks = owner, name, nn.ModuleList(networks)
        self.rate, self.betas, self.sharing = rate, betas, sharing
        trained = {p for p in (self.networks.parameters() if among is None else among) if p.requires_grad}
        named = {key: p for key, p in owner.named_parameters() if p in trained}
        # Odd sizes go last, so that the large tensors stay aligned. Equal shapes lie together.
        self.keys = sorted(named, key=lambda key: (named[key].numel() % 16 != 0, named[key].shape))
        self.parameters = [named[key] for key in self.keys]
        self.orders = [_memory_order(p) for p in self.parameters]

    def _flat(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.permute(order).reshape(-1) for tensor, order in zip(tensors, self.orders, strict=True)]

    def _views(self, flat: Tensor) -> Iterator[Tensor]:
        """Each has its parameter's layout."""
        for p, part in zip(self.parameters, flat.split([p.numel() for p in self.parameters]), strict=True):
            yield part.as_strided(p.shape, p.stride())

    @torch.no_grad()
    def start(self) -> None:
        if self.sharing is None:
            self.weights: Tensor = torch.cat(self._flat(self.parameters)).repeat(2, 1)  # live, average
            for parameter, view in zip(self.parameters, self._views(self.weights[0]), strict=True):
                parameter.data = view
        else:
            self.weights = self.sharing.weights
        self.moments = torch.zeros_like(self.weights)
        self.gradient = torch.empty_like(self.weights[0])
        self.rates = self.weights.new_zeros(3)  # the loop fills these from `schedule`
        self.kernels = backends.kernels(backends.choose(self.owner.backend, self.weights))
        self.networks.train()

        saved = self.owner.optimiser_states.get(self.name, {})
        self.count = int(saved.get("count", 0))
        for row in (0, 1):
            for key, view in zip(self.keys, self._views(self.moments[row]), strict=True):
                if key in saved:  # a parameter that has grown keeps the moments of its older part
                    view.copy_(pad_to(saved[key][row], view.shape))

    def schedule(self, scale: Tensor, averaging: Tensor) -> Tensor:
        """[steps, 3] the rates of each coming step, from the learning rate's scale and the average's share."""
        t = self.count + 1 + torch.arange(len(scale), dtype=torch.float64)
        first, second = 1 - self.betas[0] ** t, (1 - self.betas[1] ** t).sqrt()
        return torch.stack([self.rate * scale * second / first, 1e-8 * second, averaging], 1).float()

    def minimise(self, output: Tensor, output_gradient: Tensor | None = None) -> None:
        minimise(output, [self], output_gradient)

    def apply(self, gradients: Sequence[Tensor]) -> None:
        torch.cat(self._flat(gradients), out=self.gradient)
        self.kernels.adam(self.weights, self.moments, distributed.average(self.gradient), self.rates, self.betas)

    def last_gradients(self) -> dict[str, Tensor]:
        return dict(zip(self.keys, self._views(self.gradient), strict=True))

    def buffers(self) -> dict[str, Tensor]:
        """All that its updates change, with such things as batch norm's running statistics."""
        return {"weights": self.weights, "moments": self.moments} | dict(self.networks.named_buffers())

    @torch.no_grad()
    def finish(self, steps: int) -> None:
        """Gives the parameters their own memory again, holding the averaged weights."""
        for parameter, view in zip(self.parameters, self._views(self.weights[1]), strict=True):
            parameter.data = view.clone()
        for buffer in self.networks.buffers():
            if buffer.is_floating_point():
                distributed.average(buffer)
        self.networks.eval()
        pairs = zip(self.keys, self._views(self.moments[0]), self._views(self.moments[1]), strict=True)
        state = {key: torch.stack(both) for key, *both in pairs}
        self.owner.optimiser_states[self.name] = state | {"count": torch.tensor(self.count + steps)}


def minimise(output: Tensor, optimisers: Sequence[Adam], output_gradient: Tensor | None = None) -> None:
    """One backward pass for optimisers of different parameters."""
    parameters = [parameter for optimiser in optimisers for parameter in optimiser.parameters]
    gradients = iter(torch.autograd.grad(output, parameters, output_gradient, materialize_grads=True))
    for optimiser in optimisers:
        optimiser.apply([next(gradients) for _ in optimiser.parameters])
