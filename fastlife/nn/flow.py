"""Flow matching (Lipman et al., 2023) on straight paths, from an image at time 0 to noise at time 1.

For Gaussian images the velocity is known exactly. So the U-Net learns only the *residual*: what real images add to the
velocity of their `Spectrum`. It starts with the right colours and grain, and few steps of sampling keep them.
"""

import itertools
import math

import torch
from torch import Tensor, nn

from fastlife import ops
from fastlife.nn.codes import CODE, generator_input
from fastlife.nn.gaussian import Gaussian
from fastlife.nn.spectrum import Spectrum
from fastlife.nn.unet import UNet

WAVES = 8  # through which the network reads the time
START = 0.95  # the time from which images are drawn. Training hardly draws later ones
COARSE = 4  # the frequencies along each side that already show at that time
SHIFT = 2  # of the sampler's times towards the noise, where the shapes form (Esser et al., 2024)
GUIDED_UNTIL = 0.5  # guidance at later steps costs a pass and gains nothing (Kynkäänniemi et al., 2024)
BOLDNESS = 1.15  # scales the residual's detail, which a small network underrates


def _coarse(coefficients: Tensor) -> Tensor:
    return coefficients[:, :, :COARSE, :COARSE]


class Flow(nn.Module):
    """A point is a batch of the spectrum's coefficients. Times are [n, 1, 1, 1]."""

    start: Tensor  # from noise and a code to the coarse coefficients at the time `START`

    def __init__(self, size: int, channels: int, width: int, backend: str) -> None:
        super().__init__()
        self.spectrum, self.backend = Spectrum(size, channels), backend
        self.network = UNet(size, channels, width, 2 * WAVES + 1 + CODE)
        self.register_buffer("start", torch.eye(channels * COARSE**2, channels * COARSE**2 + CODE))
        self.eval()

    def _variance(self, time: Tensor | float) -> Tensor:
        """Of the points at that time."""
        return (1 - time) ** 2 * self.spectrum.variance + time**2

    def residual(self, point: Tensor, time: Tensor, codes: Tensor, mirrored: Tensor) -> Tensor:
        """`mirrored` [n, 1] is 1 for a mirror image. A code of zeros stands for any cluster."""
        angles = time.view(-1, 1) * torch.arange(1, WAVES + 1, device=time.device) * (math.pi / 2)
        condition = generator_input(torch.cat([angles.sin(), angles.cos(), mirrored], 1), codes)
        output = ops.forward(self.network, (self.spectrum.synthesised(point), condition), self.backend)
        return self.spectrum.analysed(output)

    def example(self, images: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """The point at that time on the path from each image to its noise, and the path's residual."""
        start = self.spectrum.coefficients(images)
        point = start.lerp(noise, time)
        gaussian_velocity = (time - (1 - time) * self.spectrum.variance) / self._variance(time) * point
        return point, noise - start - gaussian_velocity

    def fit_start(self, points: Tensor, codes: Tensor) -> None:
        """Points at the time `START` show only colour and layout. A Gaussian for each code is enough for those."""
        gaussian = Gaussian.fit(_coarse(points).flatten(1), codes, ridge=1e-3)
        self.start.copy_(gaussian.sampling_matrix())

    def _first_point(self, noise: Tensor, codes: Tensor) -> Tensor:
        point = noise * self._variance(START).sqrt()
        coarse = torch.cat([_coarse(noise).flatten(1), codes], 1) @ self.start.T
        _coarse(point).copy_(coarse.view_as(_coarse(point)))
        return point

    def _guided(self, point: Tensor, now: float, codes: Tensor, guidance: float) -> Tensor:
        """Classifier-free guidance (Ho and Salimans, 2022) of the detail alone. Guided colours turn garish."""
        time, upright = point.new_full((len(point), 1, 1, 1), now), codes.new_zeros(len(codes), 1)
        residual = guided = self.residual(point, time, codes, upright)
        if guidance != 1 and now > GUIDED_UNTIL:
            guided = self.residual(point, time, torch.zeros_like(codes), upright).lerp(residual, guidance)
        return torch.where(self.spectrum.is_detail(), BOLDNESS * guided, residual)

    def sample(self, noise: Tensor, codes: Tensor, steps: int, guidance: float) -> Tensor:
        """Images. A point divided by its deviation moves by the residual alone, so only that is integrated."""
        even = torch.linspace(1, 0, steps + 1)
        times = START * SHIFT * even / (1 + (SHIFT - 1) * even)
        standard, earlier = self._first_point(noise, codes) / self._variance(START).sqrt(), None
        for now, then in itertools.pairwise(times.tolist()):
            residual = self._guided(standard * self._variance(now).sqrt(), now, codes, guidance)
            slope = residual if earlier is None else earlier.lerp(residual, 1.5)  # Adams and Bashforth's second order
            standard = standard + (then - now) * slope / self._variance((now + then) / 2).sqrt()
            earlier = residual
        return self.spectrum.images(standard * self.spectrum.variance.sqrt()).clamp(0, 1)
