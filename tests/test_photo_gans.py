"""What a GAN does differently on photographs."""

import numpy as np
import pytest
import scipy.fft
import torch

from fastlife.memories import gan
from fastlife.students.augmentation import shifted
from fastlife.training.spectral import whitened
from helpers import error, taught, tiny


def test_whitening_weighs_scipys_coefficients():
    coefficients = np.zeros((1, 3, 32, 32))
    coefficients[0, 0, 0, 0] = coefficients[0, 0, 3, 4] = coefficients[0, 1, 0, 1] = coefficients[0, 2, 31, 31] = 1
    images = 0.5 + torch.from_numpy(scipy.fft.idctn(coefficients, axes=(1, 2, 3), norm="ortho")).float()
    expected = coefficients.copy()
    expected[coefficients == 1] = 0.5, 3, 3, 30
    assert error(scipy.fft.dctn(whitened(images).numpy(), axes=(1, 2, 3), norm="ortho"), expected) < 1e-4


def test_a_shift_mirrors_nothing_and_uses_no_pixel_twice():
    image = torch.rand(1, 3, 32, 32)
    images = image.repeat(40, 1, 1, 1).requires_grad_()
    moved = shifted(images)
    padded = np.pad(image, [(0, 0), (0, 0), (4, 4), (4, 4)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, 3, 32, 32)).reshape(-1, 3, 32, 32)
    found = [np.flatnonzero((windows == own).all((1, 2, 3))).item() for own in moved.detach().numpy()]
    assert len(set(found)) > 20
    assert torch.autograd.grad(moved.sum(), images)[0].unique().tolist() == [0, 1]


def test_a_smooth_start_enlarges_a_flat_image_without_a_checkerboard():
    generator = tiny().state.networks.generator(4, 8, 0)
    last = generator.layers[-2]

    def ripple():
        with torch.no_grad():
            return float(last(torch.ones(1, last.in_channels, 8, 8))[:, :, 2:-2, 2:-2].std((2, 3)).max())

    before = ripple()
    generator.start_smooth()
    assert ripple() < 1e-6 < 0.01 < before


@pytest.mark.parametrize("method", ["cgkd", "lgaa"])
def test_the_critic_sees_real_and_fake_images_whitened(method, monkeypatch):
    seen, wgan_gp = [], gan.wgan_gp

    def recorded(critic, real, fake, *others):
        seen.extend([real, fake])
        return wgan_gp(critic, real, fake, *others)

    monkeypatch.setattr(gan, "wgan_gp", recorded)
    taught(method, count=1, steps=1, whitened_critic=True)
    assert seen
    assert all(images.min() < 0 for images in seen)
