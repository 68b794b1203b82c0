"""What the student does differently on photographs."""

import numpy as np
import pytest
import scipy.fft
import torch

from fastlife.students.augmentation import shifted_and_mirrored
from fastlife.training.spectral import spectral_error, spectral_loss
from fastlife_export import Runtime
from helpers import error, tasks, taught


def test_the_spectral_error_weighs_scipys_coefficients():
    difference = np.zeros((3, 3, 32, 32))
    difference[0, 0, 0, 0] = difference[1, 0, 3, 4] = difference[2, 1, 0, 1] = 1
    output = torch.from_numpy(scipy.fft.idctn(difference, axes=(1, 2, 3), norm="ortho")).float()
    assert spectral_error(output, torch.zeros_like(output)).tolist() == pytest.approx([0.5, 3, 6], rel=1e-4)


def test_muon_and_adam_share_out_the_weights_of_a_student_of_photographs():
    student = taught(count=1, steps=1, likelihood="spectral", student_width=8, latent=16).state.student
    adam, muon = (set(student.optimiser_states[name]) - {"count"} for name in ("student", "muon"))
    assert {"encoder.layers.7.weight", "decoder.layers.0.weight"} <= muon
    assert adam ^ muon == {name for name, _ in student.named_parameters() if not name.startswith("classifier")}


def test_a_striking_image_pulls_no_harder_than_a_usual_one():
    output = (torch.tensor([0.05, 0.5]).view(2, 1, 1, 1) * torch.randn(1, 3, 32, 32)).requires_grad_()
    (gradient,) = torch.autograd.grad(spectral_loss(output, torch.zeros_like(output)).sum(), output)
    assert gradient[1].norm() < gradient[0].norm()


def test_the_student_sees_photographs_moved_by_whole_pixels():
    images = torch.rand(1, 3, 32, 32).expand(60, -1, -1, -1)
    both = np.pad(torch.cat([images[:1], images[:1].flip(3)]), [(0, 0), (0, 0), (4, 4), (4, 4)], "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(both, (1, 3, 32, 32)).reshape(-1, 3, 32, 32)
    found = [np.flatnonzero((windows == own).all((1, 2, 3))) for own in shifted_and_mirrored(images).numpy()]
    assert all(len(own) == 1 for own in found)
    assert len(np.unique(found)) > 30


@pytest.mark.parametrize(
    ("method", "settings"),
    [("dts", {}), ("dts", {"student": "conditional", "decoder_sees_label": True}), ("lgaa", {}), ("cycle-cvae", {})],
)
def test_every_student_of_photographs_learns_the_moved_images(method, settings, monkeypatch):
    targets = []

    def recorded(output, target):
        targets.append(target)
        return spectral_loss(output, target)

    monkeypatch.setattr("fastlife.students.autoencoder.shifted_and_mirrored", torch.ones_like)
    monkeypatch.setattr("fastlife.training.vae.spectral_loss", recorded)
    taught(method, count=1, steps=1, likelihood="spectral", **settings)
    assert (targets[0] == 1).all()


@pytest.mark.parametrize("int8", [False, True])
def test_samples_are_sharpened_in_the_export_too_and_reconstructions_are_not(tmp_path, int8):
    learner = taught(count=1, likelihood="spectral")
    learner.export(tmp_path, int8)
    runtime, latents = Runtime(tmp_path), learner.encode(tasks()[0][:200])
    assert error(runtime.decode(latents), learner.decode(latents)) < (0.05 if int8 else 1e-4)
    plain, ours, exported = (
        np.abs(scipy.fft.dctn(np.asarray(own), axes=(2, 3))[..., 16:, 16:]).mean()
        for own in (learner.decode(latents), learner.sample(400, seed=0), runtime.sample(400, seed=0))
    )
    assert min(ours, exported) > 2 * plain
