"""Flow experts: their maths against independent results, and their life in a run."""

import functools

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastlife
from fastlife import InputError
from fastlife.data import Images
from fastlife.memories.flow import FlowExpert
from fastlife.nn.codes import code
from fastlife.nn.flow import START, Flow
from fastlife.nn.spectrum import Spectrum
from fastlife.replay.pools import Pool, Slow
from fastlife.training.adam import Trainable
from fastlife.training.muon import Muon
from helpers import error, same_weights, tasks, taught, tiny

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200), "yellow": (200, 200, 60)}


def squares(*names, count=200):
    """A square of each label's colour, somewhere on a grey ground."""
    random, labels = np.random.default_rng(len(names[0])), list(names) * count
    pixels = random.integers(110, 130, (len(labels), 32, 32, 3), np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        y, x = random.integers(0, 9, 2)
        image[y : y + 24, x : x + 24] = COLOURS[label]
    return Images(pixels, labels)


def share_drawn_right(learner, label):
    middles = learner.sample(40, label=label, teacher=True, seed=0)[:, :, 12:20, 12:20].mean((2, 3))
    nearest = torch.cdist(255 * middles, torch.tensor(list(COLOURS.values())).float()).argmin(1)
    return float((nearest == list(COLOURS).index(label)).float().mean())


@functools.cache
def after_two_tasks():
    """One expert, which is reused."""
    learner = tiny("lts", width=8, flow_steps=4, flow_effort=1, clusters=2)
    for names in ("red", "green"), ("blue",):
        learner.learn(squares(*names), True, 150)
    return learner


@settings(max_examples=10)
@given(st.sampled_from([32, 64]), st.sampled_from([1, 3]), st.integers(0, 100))
def test_the_spectrum_is_scipys_cosine_transform_and_loses_nothing(size, channels, seed):
    images = torch.rand(5, channels, size, size, generator=torch.Generator().manual_seed(seed))
    spectrum = Spectrum(size, channels)
    spectrum.fit(images)
    assert error(spectrum.analysed(images), scipy.fft.dctn(images.numpy(), axes=(1, 2, 3), norm="ortho")) < 1e-5
    assert error(spectrum.images(spectrum.coefficients(images)), images) < 1e-5


def test_gaussian_images_leave_no_residual_that_the_point_predicts():
    flow, shape = Flow(32, 1, 4, "reference"), (4000, 1, 32, 32)
    images = flow.spectrum.synthesised(torch.randn(shape) * torch.linspace(0.1, 2, 32))
    flow.spectrum.fit(images)
    point, residual = flow.example(images, torch.randn(shape), torch.full((4000, 1, 1, 1), 0.3))
    correlation = (point * residual).mean(0) / (point.std(0) * residual.std(0))
    assert correlation.abs().max() < 0.08


def test_an_untrained_flow_draws_the_colours_and_grain_of_its_images():
    flow = Flow(32, 3, 4, "reference")
    images = torch.tensor([0.3, 0.5, 0.7]).view(1, 3, 1, 1) + 0.01 * torch.randn(500, 3, 32, 32).cumsum(3)
    flow.spectrum.fit(images)
    codes = code(0).expand(500, -1)
    flow.fit_start(flow.example(images, torch.randn_like(images), torch.tensor(START))[0], codes)
    with torch.no_grad():
        drawn = flow.sample(torch.randn_like(images), codes, 2, 2.0)
    assert error(drawn.mean((0, 2, 3)), images.mean((0, 2, 3))) < 0.01
    assert error(drawn.diff(dim=3).std(), images.diff(dim=3).std()) < 0.2


@pytest.mark.parametrize("shape", [(24, 16), (16, 40)])
def test_muon_matches_pytorchs(shape):
    owner = Trainable("reference")
    owner.layer = nn.Linear(*shape, bias=False)
    theirs = nn.Parameter(owner.layer.weight.detach().clone())
    start = theirs.detach().clone()
    stock, ours = (
        torch.optim.Muon([theirs], 0.02, weight_decay=0),
        Muon(owner, "muon", [owner], 0.02, [owner.layer.weight]),
    )
    ours.start()
    ours.rates.copy_(ours.schedule(torch.ones(1), torch.ones(1))[0])
    for _ in range(3):
        theirs.grad = torch.randn_like(theirs)
        stock.step()
        ours.apply([theirs.grad])
    assert error(owner.layer.weight - start, theirs - start) < 0.03  # PyTorch's iterates in bfloat16


def test_a_pool_follows_the_weights_and_draws_only_what_it_lacks():
    table, drawn = taught("gmm", count=1).state.table(), []

    def draw(codes):
        drawn.append(len(codes))
        return (codes == table.code_of(torch.tensor([0]))).all(1).float().view(-1, 1, 1, 1).expand(-1, 3, 32, 32)

    source = Slow({0: Pool(draw)}, torch.tensor([0.75, 0.25]).double(), table)
    source.pooled(40)
    images, rows = source.pooled(60)(2000)
    assert sum(drawn) == 60
    assert images.mean((1, 2, 3)).equal((rows == 0).float())
    assert float((rows == 0).float().mean()) == pytest.approx(0.75, abs=0.03)


def test_a_reused_expert_draws_its_old_labels_and_its_new_one():
    learner = after_two_tasks()
    assert [type(memory) for memory in learner.state.memories] == [FlowExpert]
    assert min(share_drawn_right(learner, label) for label in learner.labels) >= 0.85


def test_a_saved_run_goes_on_as_the_learner_does(tmp_path):
    learner = taught(count=1, expert="flow", flow_steps=1)
    learner.save(tmp_path)
    opened = fastlife.load(tmp_path, device="cpu")
    for own in learner, opened:
        own.learn(tasks()[0][300:600], True, 3)
    assert same_weights(learner, opened)


@pytest.mark.parametrize("size", [64, 128])
def test_larger_images(size):
    learner = tiny(size=size, expert="flow", flow_steps=1, private=False)
    learner.learn(tasks("test", size)[0][:32], True, 2)
    assert learner.sample(2, teacher=True).shape == (2, 3, size, size)


def test_forgetting_and_merging():
    sites = [tiny(flow_steps=1) for _ in range(2)]
    for site, names in zip(sites, [("red", "green"), ("blue",)], strict=True):
        site.learn(squares(*names, count=30), True, 2, name=names[0])
    merged = fastlife.merge(sites, steps=2)
    merged.forget(label="green", steps=2)
    assert (merged.config.expert, merged.experts, sorted(merged.labels)) == ("flow", [0, 1], ["blue", "red"])


@pytest.mark.parametrize(
    ("images", "settings", "chosen"),
    [
        (squares("red", count=20), {}, ("flow", "spectral", 128)),
        (squares("red", count=20), {"expert": "gan", "latent": 64}, ("gan", "spectral", 64)),
        (squares("red", count=20), {"network": "mlp"}, ("gan", "gaussian", 64)),
        (squares("red", count=20), {"conditional": False}, ("gan", "gaussian", 64)),
        (squares("red", count=20), {"method": "gmm"}, ("vae", "spectral", 128)),
        (tasks()[0][:20], {}, ("gan", "gaussian", 64)),
    ],
)
def test_photographs_change_the_defaults_and_not_what_was_asked_for(images, settings, chosen, tmp_path):
    fastlife.create(device="cpu", backbone="none", **settings).save(tmp_path)
    learner = fastlife.load(tmp_path, device="cpu")
    learner.reading.settle(images)
    assert (learner.config.expert, learner.config.parts["likelihood"], learner.state.student.z_width) == chosen


def test_a_flow_expert_refuses_settings_that_it_would_ignore():
    with pytest.raises(InputError, match="set expert to gan"):
        taught(count=1, expert="flow", conditional=False)
