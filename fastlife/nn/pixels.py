"""Between images and vectors with the channels last, which is free on NHWC memory."""

from torch import Tensor, nn


class PixelFlatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class PixelUnflatten(nn.Module):
    """To images [channels, side, side]."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.unflattened_size = (channels, side, side)

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.unflattened_size[::-1]).permute(0, 3, 1, 2)
