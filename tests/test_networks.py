"""The penalty, the bank and the plain forward pass, against autograd on the modules themselves."""

import copy

import pytest
import torch
from torch import nn

from fastlife import InputError, ops
from fastlife.nn import NETWORKS
from fastlife.ops.penalty import wgan_gp
from helpers import error


def leaky():
    return nn.LeakyReLU(0.2)


CRITICS = {
    "dcgan": lambda: (
        (3, 16, 16),
        [nn.Conv2d(3, 9, 4, 2, 1), leaky(), nn.Conv2d(9, 18, 4, 2, 1), leaky(), nn.Flatten(), nn.Linear(288, 1)],
    ),
    "odd": lambda: (
        (1, 9, 7),
        [
            nn.Conv2d(1, 5, 3, 2, 1, bias=False),
            nn.ReLU(True),
            nn.Conv2d(5, 4, 3, padding="same"),
            nn.Flatten(),
            leaky(),
            nn.Linear(80, 7),
            leaky(),
            nn.Linear(7, 1),
        ],
    ),
    "all convolutions": lambda: (
        (2, 8, 8),
        [nn.Sequential(nn.Conv2d(2, 6, 4, 2, 1), leaky()), nn.Conv2d(6, 1, 4), nn.Flatten()],
    ),
    "dense": lambda: ((3, 5, 5), [nn.Flatten(), nn.Linear(75, 12), leaky(), nn.Linear(12, 1), leaky()]),
    "vectors": lambda: ((11,), [leaky(), nn.Linear(11, 12), nn.ReLU(), nn.Linear(12, 1)]),
    "up and down": lambda: (
        (2, 4, 4),
        [nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), leaky(), nn.Flatten(), nn.Linear(192, 1)],
    ),
}


def by_autograd(critic, real, fake, mix, weight=10.0):
    critic = copy.deepcopy(critic).double().cpu()
    real, fake, mix = real.double(), fake.double().requires_grad_(), mix.double().view(-1, *[1] * (real.ndim - 1))
    mixed = (mix * real + (1 - mix) * fake).detach().requires_grad_()
    (g,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    loss = critic(fake).mean() - critic(real).mean() + weight * ((g.flatten(1).norm(dim=1) - 1) ** 2).mean()
    *gradients, fake_gradient = torch.autograd.grad(loss, [*critic.parameters(), fake])
    return loss, torch.cat([g.flatten() for g in gradients]), fake_gradient


def gradients(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()])


@pytest.mark.parametrize("name", CRITICS)
def test_penalty_matches_double_backward(where, name):
    (backend, device), (shape, layers) = where, CRITICS[name]()
    critic, real, fake, mix = (
        nn.Sequential(*layers).to(device),
        torch.rand(5, *shape),
        torch.randn(5, *shape),
        torch.rand(5),
    )
    loss, fake_gradient = wgan_gp(
        critic, real.to(device), fake.clone().to(device).requires_grad_(), mix.to(device), 3.0, backend
    )
    (2 * loss).backward()
    assert (
        max(map(error, (loss, gradients(critic) / 2, fake_gradient), by_autograd(critic, real, fake, mix, 3.0))) < 1e-4
    )


def test_a_zero_critic_pays_the_whole_weight(where):
    (backend, device), (shape, layers) = where, CRITICS["dcgan"]()
    critic = nn.Sequential(*layers).to(device)
    for parameter in critic.parameters():
        nn.init.zeros_(parameter)
    loss = ops.wgan_gp_loss(critic, *torch.rand(2, 3, *shape, device=device), weight=7.0, backend=backend)
    loss.backward()
    assert loss.item() == pytest.approx(7)
    assert gradients(critic).isfinite().all()


def test_a_linear_critic_of_unit_norm_pays_nothing(where):
    critic, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(1024, 1)).to(where[1]),
        torch.rand(3, 1, 32, 32, device=where[1]),
    )
    nn.init.constant_(critic[1].weight, 1 / 32)
    assert ops.wgan_gp_loss(critic, images, images, backend=where[0]).item() == pytest.approx(0, abs=1e-5)


def test_conditions_project_the_output():
    critic, (real, fake), mix = NETWORKS["conv"].encoder(32, 3, 4, 6), torch.rand(2, 5, 3, 32, 32), torch.rand(5)
    condition, results = torch.randn(5, 6), []
    for backend in ("cpp", "reference"):
        critic.zero_grad()
        loss, fake_gradient = wgan_gp(critic, real, fake.requires_grad_(), mix, 10.0, backend, condition)
        loss.backward()
        results.append((loss, gradients(critic), fake_gradient))
    assert max(map(error, *results)) < 1e-4


def test_frozen_layers_get_no_gradient():
    shape, layers = CRITICS["dcgan"]()
    critic, (real, fake), mix = nn.Sequential(*layers), torch.rand(2, 4, *shape), torch.rand(4)
    expected = by_autograd(critic, real, fake, mix)[1]
    critic[0].requires_grad_(False)
    ops.wgan_gp_loss(critic, real, fake, mix, backend="cpp").backward()
    assert critic[0].weight.grad is None
    assert error(gradients(critic[1:]), expected[-len(gradients(critic[1:])) :]) < 1e-4


@pytest.mark.parametrize(
    "layer",
    [
        nn.GELU(),
        nn.Tanh(),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 4, 3, 1, 2, dilation=2),
        nn.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect"),
        nn.LeakyReLU(-0.5),
        "hook",
    ],
    ids=str,
)
def test_other_layers_run_in_pytorch_between_the_kernels(layer):
    if layer == "hook":
        layer = nn.ReLU()
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    critic = nn.Sequential(nn.Conv2d(1, 4, 4, 2, 1), layer, nn.Flatten(), nn.Linear(64, 1))
    (real, fake), mix = torch.rand(2, 4, 1, 8, 8), torch.rand(4)
    with ops.record_backends() as used:
        ops.wgan_gp_loss(critic, real, fake, mix).backward()
    assert used == {"cpp"}
    assert error(gradients(critic), by_autograd(critic, real, fake, mix)[1]) < 1e-4
    assert "1" in {fallback.module for fallback in ops.explain(critic, real, penalty=True)}
    with pytest.raises(InputError, match="cpp backend cannot run"):
        ops.wgan_gp_loss(critic.double(), real.double(), fake.double(), backend="cpp")


def test_penalty_refusals():
    critic, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 1)), torch.rand(4, 1, 4, 4)
    for message, call in {
        "batch norm, which in training couples": lambda: ops.wgan_gp_loss(
            nn.Sequential(nn.BatchNorm2d(1), critic), images, images
        ),
        "one shape": lambda: ops.wgan_gp_loss(critic, images, images[:3]),
        "one share": lambda: ops.wgan_gp_loss(critic, images, images, torch.rand(3)),
        "one score": lambda: ops.wgan_gp_loss(nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), images, images),
        "unknown backend": lambda: ops.wgan_gp_loss(critic, images, images, backend="cuda"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def norm(channels):
    layer = nn.BatchNorm2d(channels).eval()
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


GENERATORS = {
    "plain": lambda: [
        nn.Linear(6, 160),
        nn.Unflatten(1, (10, 4, 4)),
        nn.ReLU(),
        nn.ConvTranspose2d(10, 9, 4, 2, 1),
        leaky(),
        nn.ConvTranspose2d(9, 3, 4, 2, 1),
        nn.Sigmoid(),
    ],
    "dcgan": lambda: [
        nn.Unflatten(1, (6, 1, 1)),
        nn.ConvTranspose2d(6, 8, 4, bias=False),
        norm(8),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 1, 4, 2, 1),
        nn.Tanh(),
    ],
    "norms anywhere": lambda: [
        nn.Linear(6, 30),
        nn.Unflatten(1, (5, 2, 3)),
        norm(5),
        nn.ReLU(),
        norm(5),
        nn.ConvTranspose2d(5, 4, 3, 2, 1, 1),
        nn.Tanh(),
        nn.Conv2d(4, 2, 3, 1, 1),
    ],
    "dense": lambda: [nn.Linear(6, 9), nn.Sigmoid(), nn.Linear(9, 48), nn.Sigmoid(), nn.Unflatten(1, (3, 4, 4))],
}


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("groups", [[1], [5, 0, 1, 3]], ids=str)
def test_bank_matches_each_generator(where, name, groups):
    backend, device = where
    generators = [nn.Sequential(*GENERATORS[name]()).to(device) for _ in groups]
    expert = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))[torch.randperm(sum(groups))]
    z = torch.randn(6, len(expert), device=device).T
    expected = torch.cat([generators[e](row[None]) for e, row in zip(expert, z, strict=True)])
    assert error(ops.ExpertBank(generators, backend)(z, expert), expected) < 1e-5


@pytest.mark.parametrize("name", GENERATORS)
def test_forward_is_differentiable(where, name):
    network, z = nn.Sequential(*GENERATORS[name]()).to(where[1]), torch.randn(3, 6, device=where[1], requires_grad=True)
    signal, results = torch.randn_like(network(z)), []
    for output in network(z), ops.forward(network, z, where[0]):
        results.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(output, [z, *network.parameters()], signal)])
        )
    assert error(*results) < 1e-5


@pytest.mark.parametrize("family", NETWORKS)
@pytest.mark.parametrize(("size", "channels"), [(32, 3), (64, 1), (128, 3)])
def test_own_networks_run_on_the_kernels(family, size, channels):
    writer, reader = NETWORKS[family].decoder(size, channels, 2, 7), NETWORKS[family].encoder(size, channels, 2, 5)
    z = torch.randn(3, 7)
    images = ops.forward(writer, z, "cpp")
    assert images.shape == (3, channels, size, size)
    assert max(error(images, writer(z)), error(ops.forward(reader, images, "cpp"), reader(images))) < 1e-5


def test_bank_is_frozen_and_takes_any_module():
    generators = [nn.Sequential(nn.Linear(3, 4), nn.GELU()) for _ in range(2)]
    bank, z = ops.ExpertBank(generators), torch.randn(2, 3)
    expected = torch.stack([generators[1](z[0]), generators[0](z[1])])
    nn.init.zeros_(generators[0][0].weight)
    assert error(bank(z, torch.tensor([1, 0])), expected) < 1e-6


def test_bank_refusals_and_empty_batch():
    bank, z = ops.ExpertBank([nn.Sequential(*GENERATORS["plain"]())] * 2), torch.randn(2, 6)
    assert bank(z[:0], torch.empty(0, dtype=torch.int64)).shape == (0, 3, 16, 16)
    for expert in [0, 2], [-1, 0]:
        with pytest.raises(IndexError, match="the bank has 0 to 1"):
            bank(z, torch.tensor(expert))
    with pytest.raises(InputError, match="int64"):
        bank(z, torch.zeros(2))
    with pytest.raises(InputError, match="differs"):
        ops.ExpertBank([nn.Linear(2, 2), nn.Linear(2, 3)])
    with pytest.raises(InputError, match="at least one"):
        ops.ExpertBank([])


def test_auto_leaves_large_kernels_to_pytorch():
    layers = nn.Conv2d(3, 32, 4, 2, 1), leaky(), nn.Conv2d(32, 32, 5, 1, 2), leaky(), nn.Flatten(), nn.Linear(8192, 1)
    critic, (real, fake), mix = nn.Sequential(*layers), torch.rand(2, 32, 3, 32, 32), torch.rand(32)
    with ops.record_backends() as used:
        ops.wgan_gp_loss(critic, real, fake, mix).backward()
    assert used == {"reference", "cpp"}
    assert error(gradients(critic), by_autograd(critic, real, fake, mix)[1]) < 1e-3
