"""The last step of drawing a photograph with the student."""

import torch
from torch import Tensor, nn

from fastlife.config import Config
from fastlife.nn.spectrum import cosines
from fastlife.students.autoencoder import AutoencoderSettings

STRENGTH = 0.8
FULL_FROM = 12  # the index of the cosine from which the whole strength applies


class Sharpening(nn.Module):
    """A decoder gives the mean of the images that a latent may stand for, and a mean has too little fine detail.

    This raises it to about that of photographs. Reconstructions go without, since it would add to their error.
    """

    matrix: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        basis, gains = cosines(side), 1 + STRENGTH * (torch.arange(side) / FULL_FROM).clamp(max=1) ** 2
        self.register_buffer("matrix", basis.T @ (gains[:, None] * basis))

    def forward(self, images: Tensor) -> Tensor:
        return (self.matrix @ images @ self.matrix).clamp(0, 1)


def sharpening_for(config: Config) -> Sharpening | None:
    return Sharpening(config.size) if config.of(AutoencoderSettings).for_photographs else None
