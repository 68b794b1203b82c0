"""The student's prior: Gaussians for clusters, or a kernel for each generated image."""

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlife.students.prior import Prior
from fastlife_export import Runtime
from helpers import taught


@pytest.fixture(scope="module")
def table():
    """Two labels, a row for each."""
    return taught("gmm", count=1, steps=1).state.table()


def drawn(prior, table, row, count=20_000):
    return prior.sample(count, prior.probabilities(torch.eye(2).double()[row], table))[0].numpy()


@settings(max_examples=5)
@given(st.integers(0, 100), st.booleans())
def test_each_label_keeps_its_mean_and_variances(table, seed, kernels):
    torch.manual_seed(seed)
    rows, prior = torch.arange(400) % 2, Prior(2)
    latents = torch.randn(400, 6) * torch.linspace(0.5, 2, 6) + 5 * rows[:, None]
    prior.fit(latents, rows, table, kernels)
    for row in (0, 1):
        own, samples = latents[rows == row].numpy(), drawn(prior, table, row)
        np.testing.assert_allclose(samples.mean(0), own.mean(0), atol=0.07)
        np.testing.assert_allclose(samples.std(0), own.std(0), rtol=0.03)


def test_kernels_keep_the_tails_that_gaussians_lose(table):
    latents, kurtosis = torch.distributions.Laplace(0.0, 1.0).sample((2000, 64)), {}
    for kernels in (False, True):
        prior = Prior(4)
        prior.fit(latents, torch.zeros(2000, dtype=torch.int64), table, kernels)
        kurtosis[kernels] = scipy.stats.kurtosis(drawn(prior, table, 0)).mean()
    assert kurtosis[True] > 2 > 1 > kurtosis[False]  # Laplace's is 3, and a Gaussian's 0


def test_kernels_take_the_place_of_gaussians_label_by_label(table):
    rows, prior = torch.arange(200) % 2, Prior(3)
    latents = torch.randn(200, 6) + 5 * rows[:, None]
    prior.fit(latents, rows, table)
    prior.fit(latents[rows == 0], rows[rows == 0], table, kernels=True)
    assert drawn(prior, table, 1).std(0) == pytest.approx(latents[rows == 1].std(0), rel=0.05)
    prior.fit(latents, rows, table, kernels=True)
    assert prior.factor.shape == (200, 6, 0)


def test_a_flows_prior_has_distinct_kernels_and_the_runtime_samples_them(tmp_path):
    learner = taught(count=1, steps=20, expert="flow", flow_steps=1, flow_effort=0.1)
    centres = learner.state.student.prior.mean
    assert len(centres.unique(dim=0)) == len(centres) >= 600
    learner.export(tmp_path)
    ours, theirs = learner.sample(2000, seed=0).numpy(), Runtime(tmp_path).sample(2000, seed=0)
    assert np.abs(ours.mean(0) - theirs.mean(0)).mean() < 0.1 * ours.std(0).mean()
    assert theirs.std(0).mean() == pytest.approx(ours.std(0).mean(), rel=0.1)


@pytest.mark.parametrize("method", ["finetune", "reservoir"])
def test_the_latents_of_real_images_are_never_kept(method):
    assert len(taught(method, count=1, steps=1, likelihood="spectral").state.student.prior.mean) <= 16
