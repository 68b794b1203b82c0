"""A network, wrapped for the kernels once."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife import ops
from fastlife.nn.growing import grow

Function = Callable[[Tensor], Tensor]
FAINT = 0.3  # scales a smooth start's last layer, so that its sigmoid does not saturate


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

    @torch.no_grad()
    def start_smooth(self) -> None:
        """Each 4x4 transposed convolution becomes a smooth enlargement and a random 2x2 filter: no checkerboard.

        The user's own module keeps the weights that it came with.
        """
        doubling = [m for m in self.modules() if isinstance(m, nn.ConvTranspose2d) and m.kernel_size == (4, 4)]
        if self.users or not doubling:
            return
        for layer in doubling:
            inputs, outputs = layer.weight.shape[:2]
            tent = torch.tensor([0.5, 1, 0.5])
            filters = torch.randn(inputs * outputs, 1, 2, 2) / (4 * inputs) ** 0.5
            layer.weight.copy_(F.conv_transpose2d(filters, tent.outer(tent)[None, None]).view(inputs, outputs, 4, 4))
        doubling[-1].weight.mul_(FAINT)


def bank(networks: Sequence[Network]) -> ops.ExpertBank:
    """Frozen copies of networks of one shape, which run in one pass."""
    return ops.ExpertBank([network.layers for network in networks], networks[0].backend)
