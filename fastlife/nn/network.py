"""A network, wrapped for the kernels once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastlife import ops
from fastlife.nn.growing import grow

Function = Callable[[Tensor], Tensor]


class Network(nn.Module):
    """Runs its layers on the kernels where they can take them. It is in eval mode, except while it is trained."""

    def __init__(self, layers: nn.Sequential, backend: str, users: bool = False) -> None:
        """With `users`, the layers hold a module of the user's."""
        super().__init__()
        self.layers, self.backend, self.users = layers, backend, users
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return ops.forward(self.layers, x, self.backend)

    def grow_inputs(self, count: int) -> None:
        grow(self.layers[0], inputs=count)

    def grow_outputs(self, count: int) -> None:
        grow(self.layers[-1], outputs=count)

    @torch.no_grad()
    def take_outputs(self, sources: list[int]) -> None:
        """Output i becomes what output sources[i] was. A source of -1 gives an output of zero."""
        layer = self.layers[-1]
        assert isinstance(layer, nn.Linear)
        layer.weight, layer.bias = (
            nn.Parameter(torch.cat([old, torch.zeros_like(old[:1])])[sources]) for old in (layer.weight, layer.bias)
        )
        layer.out_features = len(sources)

    @torch.no_grad()
    def start_at(self, images: Tensor) -> None:
        """At the images' mean colour. From grey, a decoder overshoots towards it, and its sigmoid saturates.

        The user's own module keeps the weights that it came with.
        """
        if self.users:
            return
        last = [layer for layer in self.modules() if list(layer.parameters(recurse=False))][-1]
        bias, colour = getattr(last, "bias", None), images.mean((0, 2, 3))
        if bias is not None and len(bias) % len(colour) == 0:
            bias.copy_(colour.logit(0.02).repeat(len(bias) // len(colour)))


def bank(networks: Sequence[Network]) -> ops.ExpertBank:
    """Frozen copies of networks of one shape, which run in one pass."""
    return ops.ExpertBank([network.layers for network in networks], networks[0].backend)
