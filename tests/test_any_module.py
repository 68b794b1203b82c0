"""Modules as people write them, on the kernels, against the same modules in PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastlife import InputError, ops
from fastlife.ops.backends import record_fallbacks
from fastlife.speed import networks
from helpers import error


def flat(gradients):
    return torch.cat([g.flatten() for g in gradients])


def gradients(loss, module, *more):
    return flat(torch.autograd.grad(loss, [*module.parameters(), *more], materialize_grads=True))


def penalties_by_autograd(critic, real, fake, mix, *labels):
    """The gradients of WGAN-GP's loss and of R1, in float64."""
    critic, real, fake, mix = copy.deepcopy(critic).cpu().double(), real.double(), fake.double(), mix.double()

    def score(x):
        return critic(x, *labels).reshape(len(x), -1).mean(1)

    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(score(x).sum(), x, create_graph=True)[0].flatten(1).norm(dim=1)

    mixed = torch.lerp(fake, real, mix.view(-1, 1, 1, 1))
    wgan = score(fake).mean() - score(real).mean() + 3 * (slope(mixed) - 1).square().mean()
    return gradients(wgan, critic), gradients(3 / 2 * slope(real).square().mean(), critic)


def check_penalties(critic, real, fake, backend, device="cpu", *labels):
    mix = torch.rand(len(real))
    expected = penalties_by_autograd(critic, real, fake, mix, *labels)
    critic, real, fake, mix, *labels = (own.to(device) for own in (critic, real, fake, mix, *labels))
    wgan = ops.wgan_gp_loss(critic, real, fake, mix, 3.0, backend, *labels)
    r1 = ops.r1_penalty(critic, real, 3.0, backend, *labels)
    assert max(map(error, (gradients(wgan, critic), gradients(r1, critic)), expected)) < 1e-4


@pytest.mark.parametrize("name", ["wrapped", "spectral norm", "label", "patch", "ResNet"])
def test_penalties_of_usual_critics(where, name):
    critic, (real, fake) = networks.CRITICS[name](8, 3, 4).eval(), torch.rand(2, 2, 3, 8, 8)
    labels = [torch.tensor([7, 1])] if name == "label" else []
    check_penalties(critic, real, fake, *where, *labels)


@pytest.mark.parametrize("name", ["ResNet", "R3GAN", "thesis"])
def test_penalties_of_critics_wide_enough_for_winograd(name):
    check_penalties(networks.CRITICS[name](32, 3, 16), *torch.rand(2, 3, 3, 32, 32), "auto")


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_spectral_norm_iterates_once_a_call(norm, activation, backend):
    def critic():
        torch.manual_seed(1)
        return nn.Sequential(norm(nn.Conv2d(3, 8, 4, 2, 1)), activation(), nn.Flatten(), norm(nn.Linear(128, 1)))

    ours, once, (real, fake), mix = critic(), critic(), torch.rand(2, 4, 3, 8, 8), torch.rand(4)
    found = gradients(ops.wgan_gp_loss(ours, real, fake, mix, 3.0, backend), ours)
    with torch.no_grad():
        once(real)
    assert ours[0].training
    assert error(flat(ours.buffers()), flat(once.buffers())) < 1e-6
    assert error(found, penalties_by_autograd(once.eval(), real, fake, mix)[0]) < 1e-4


def check_forward(module, inputs, backend="cpp"):
    twin, results = copy.deepcopy(module), []
    for own, run in (module, lambda x: ops.forward(module, x, backend)), (twin, lambda x: twin(*x)):
        x = inputs[0].clone().requires_grad_()
        output = run((x * 1, *inputs[1:]))
        loss = (output * torch.linspace(-1, 2, output.numel(), device=x.device).view(output.shape)).sum()
        results.append((output, gradients(loss, own, x), flat([x, *own.buffers()])))
    assert results[0][0].shape == results[1][0].shape
    assert max(map(error, *results)) < 1e-4


def test_a_unet(where):
    inputs = torch.rand(2, 3, 4, 4, device=where[1]), torch.rand(2, device=where[1])
    check_forward(networks.UNet(3, 8).to(where[1]), inputs, where[0])


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv4_conv_small", "regnetx_002", "test_vit", "test_convnext"])
@pytest.mark.parametrize("training", [False, True])
def test_timms_models(name, training):
    import timm

    model = timm.create_model(name, num_classes=5, **{"img_size": 64} if "vit" in name else {}).train(training)
    x, twin = torch.rand(4, 3, 64, 64), copy.deepcopy(model)
    assert error(ops.forward(model, x), twin(x)) < 2e-4


class Program(nn.Module):
    """Steps on a stack of images of 4 channels, so that values are shared and changed in place in every way."""

    STEPS = {  # noqa: RUF012
        "conv": lambda m, x, _: m.conv(x),
        "pointwise": lambda m, x, _: m.pointwise(x),
        "grouped": lambda m, x, _: m.grouped(x),
        "relu": lambda m, x, _: F.relu(x),
        "leaky": lambda m, x, _: F.leaky_relu(x, 0.3),
        "conv, relu_": lambda m, x, _: m.conv(x).relu_(),
        "relu_": lambda m, x, _: F.relu(x, inplace=True),
        "mul_": lambda m, x, _: x.mul_(1.5),
        "mul_ through a view": lambda m, x, _: (x.flatten(1).mul_(1.5), x)[1],
        "view": lambda m, x, _: x.flatten(1).view(-1, 4, 4, 4),
        "tanh": lambda m, x, _: x.tanh(),
        "silu": lambda m, x, _: F.silu(x),
        "group norm": lambda m, x, _: m.norm(x),
        "batch norm": lambda m, x, _: F.batch_norm(x, m.mean, m.variance, m.norm.weight, m.norm.bias),
        "shift": lambda m, x, _: x + m.norm.bias.view(1, -1, 1, 1),
        "add": lambda m, x, other: other + x,
        "add_": lambda m, x, other: x.add_(other),
        "pool, upsample": lambda m, x, _: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2),
        "max pool": lambda m, x, _: F.max_pool2d(x, 3, 1, 1),
        "dense": lambda m, x, _: m.dense(x.view(len(x), -1)).view(-1, 4, 4, 4),
        "dense on pixels": lambda m, x, _: m.dense(x.permute(0, 2, 3, 1).flatten(1)).view(-1, 4, 4, 4),
        "turn": lambda m, x, _: x.permute(0, 3, 1, 2).contiguous(),
        "back": lambda m, x, _: x.permute(0, 2, 3, 1).contiguous(),
        "weights from images": lambda m, x, other: F.conv2d(x, other.mean(0)[:, :, None, :1]),
    }

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.conv, self.pointwise = nn.Conv2d(4, 4, 3, 1, 1), nn.Conv2d(4, 4, 1)
        self.grouped = nn.ConvTranspose2d(4, 4, 3, 1, 1, groups=2)
        self.norm, self.dense, self.head = nn.GroupNorm(2, 4), nn.Linear(64, 64), nn.Linear(64, 1)
        nn.init.normal_(self.norm.bias)
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("variance", torch.rand(4) + 0.5)

    def forward(self, x):
        x = kept = self.conv(x)
        for step, keep in self.steps:
            x = self.STEPS[step](self, x, kept)
            kept = x if keep else kept
        return self.head(x.flatten(1)) + kept.mean((1, 2, 3))[:, None]


STEPS = st.lists(st.tuples(st.sampled_from(list(Program.STEPS)), st.sampled_from([False, False, True])), max_size=9)


@settings(max_examples=150)
@given(STEPS)
def test_any_program_gives_pytorchs_results(steps):
    torch.manual_seed(0)
    program, (x, fake) = Program(steps), torch.randn(2, 3, 4, 4, 4)
    with torch.no_grad():
        assert error(ops.forward(program, x), program(x)) < 1e-4
    try:
        gradients(program(x.clone().requires_grad_()).sum(), program)
    except RuntimeError:  # it changes a value that PyTorch's own backward pass needs
        return
    check_forward(program, [x])
    check_penalties(program, x, fake, "cpp")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.view(len(gradient), -1).view_as(gradient)


class Between(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.a, self.b, self.norm, self.middle = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), middle

    def forward(self, x):
        return self.b(self.middle(self, self.a(self.norm(self.a(x))[:, :3])))


MIDDLES = {
    "custom function": lambda m, x: Reversed.apply(x),
    "checkpoint": lambda m, x: checkpoint(m.b, x, use_reentrant=False),
    "no_grad": lambda m, x: x * torch.no_grad()(lambda: x.std())(),
    "branch on values": lambda m, x: x.relu() if x.sum() > 0 else x.tanh(),
    "float64": lambda m, x: x.double().sin().float(),
    "write to a view": lambda m, x: (x.view(len(x), -1).mul_(2), x)[1],
    "write behind a view": lambda m, x: (x.flatten(1), x.mul_(2))[0].view(x.shape),
    "write to a real view": lambda m, x: ((y := F.gelu(x)).flatten(1).mul_(2), y)[1],
    "write to a copy": lambda m, x: (x.permute(0, 2, 3, 1).contiguous().mul_(2), x)[1],
    "new weights": lambda m, x: (m.b(x), setattr(m.b.bias, "data", m.b.bias.data + 1))[0],
}


@pytest.mark.parametrize("name", MIDDLES)
def test_code_that_cannot_be_deferred(name):
    module = Between(MIDDLES[name])
    for _ in range(2):
        check_forward(module, [torch.randn(2, 3, 12, 12)])


def test_an_input_is_changed_once_by_a_module_that_starts_twice():
    class Scaling(Between):
        def forward(self, x):
            return super().forward(x.mul_(2))

    x = torch.ones(2, 3, 12, 12)
    ops.forward(Scaling(MIDDLES["custom function"]), x)
    assert (x == 2).all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_tensors_that_the_module_keeps_are_real(mode):
    module, x = Between(lambda m, x: setattr(m, "kept", x) or x).eval(), torch.randn(2, 3, 12, 12)
    with mode():
        ops.forward(module, x)
    ours = module.kept
    module(x)
    assert type(ours) is torch.Tensor
    assert error(ours, module.kept) < 1e-5
    if mode is torch.enable_grad:
        assert error(gradients(ours.sum(), module), gradients(module.kept.sum(), module)) < 1e-4


def test_a_second_derivative_is_refused():
    x = torch.rand(2, 3, 8, 8, requires_grad=True)
    with pytest.raises(InputError, match="r1_penalty"):
        torch.autograd.grad(ops.forward(nn.Conv2d(3, 4, 3), x).sum(), x, create_graph=True)


def test_weights_that_change_before_the_backward_pass_are_an_error():
    layer = nn.Linear(4, 4)
    y = ops.forward(layer, torch.rand(2, 4, requires_grad=True))
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_lazy_modules():
    module, x = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU()), torch.rand(2, 3, 8, 8)
    for _ in range(2):
        assert error(ops.forward(module, x), module(x)) < 1e-4


@pytest.mark.parametrize("name", ["bare", "label", "ResNet"])
def test_penalties_in_inference_mode(name):
    def values():
        torch.manual_seed(0)
        (real, fake), labels = torch.rand(2, 2, 3, 8, 8), torch.tensor([7, 1]) if name == "label" else None
        assert isinstance(ops.explain(critic, real if labels is None else (real, labels)), list)
        return ops.wgan_gp_loss(critic, real, fake, labels=labels), ops.r1_penalty(critic, real, labels=labels)

    critic = networks.CRITICS[name](8, 3, 4)
    assert torch.inference_mode()(values)() == values()


def test_a_bank_draws_a_generators_noise_on_every_call():
    class Noisy(nn.Linear):
        def forward(self, z):
            return super().forward(z) + torch.randn(1, 3)

    bank, z, expert = ops.ExpertBank([Noisy(2, 3)]), torch.rand(2, 2), torch.zeros(2).long()
    assert not torch.equal(bank(z, expert), bank(z, expert))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_bank_takes_the_older_weight_norm():
    generator, z = nn.utils.weight_norm(nn.Linear(2, 3)), torch.rand(2, 2)
    assert error(ops.ExpertBank([generator])(z, torch.zeros(2).long()), generator(z)) < 1e-5


def test_hooks_run_once_and_see_real_tensors():
    module, seen, x = Between(lambda m, x: x.relu()).eval(), [], torch.randn(2, 3, 12, 12)
    module.b.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    assert error(ops.forward(module, x), module(x)) < 1e-5
    assert [type(own) for own in seen] == [torch.Tensor] * 2


def test_a_changed_attribute_takes_effect():
    module, x = Between(lambda m, x: F.leaky_relu(x, m.slope)).eval(), torch.randn(2, 3, 12, 12)
    for module.slope in 0.1, 0.9:
        assert error(ops.forward(module, x), module(x)) < 1e-5


def test_the_modules_own_error_comes_through():
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        ops.forward(nn.Conv2d(3, 4, 3), torch.rand(1, 2, 8, 8))


def test_only_standard_plain_modules_may_be_captured():
    for name, capturable in ("bare", True), ("wrapped", False), ("spectral norm", False):
        with record_fallbacks() as reasons:
            ops.forward(networks.CRITICS[name](32, 3, 2), torch.rand(2, 3, 32, 32))
        assert capturable == (not reasons)


def test_a_bank_takes_wrapped_and_residual_generators():
    class Generator(nn.Module):
        def __init__(self, residual):
            super().__init__()
            self.dense, self.conv, self.residual = nn.Linear(5, 128), nn.Conv2d(8, 8, 3, padding=1), residual

        def forward(self, z):
            x = F.interpolate(self.dense(z).view(-1, 8, 4, 4).relu(), scale_factor=2)
            return torch.tanh(self.conv(x) + x if self.residual else self.conv(x))

    z, expert = torch.randn(6, 5), torch.tensor([1, 0, 1, 1, 0, 1])
    for kinds, plain in ([False, False], True), ([True, True], False), ([False, True], False):
        generators = [Generator(residual) for residual in kinds]
        bank, expected = (
            ops.ExpertBank(generators),
            [generators[e](row[None]) for e, row in zip(expert, z, strict=True)],
        )
        assert bank.is_plain(z) == plain
        assert error(bank(z, expert), torch.cat(expected)) < 1e-5


def test_explain_names_what_pytorch_runs():
    x = torch.rand(2, 3, 32, 32)
    for name in "bare", "wrapped", "spectral norm", "patch":
        assert ops.explain(networks.CRITICS[name](32, 3, 2), x, penalty=True) == []
    dilated = nn.Conv2d(4, 4, 3, dilation=2)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), dilated, nn.GroupNorm(2, 4), nn.GELU())
    assert list(map(str, ops.explain(module, x))) == [
        "1: batch_norm, because batch norm is not in eval mode",
        "2: conv2d, because it has dilation, or an uneven stride or padding",
        "4: gelu, because no kernel has it",
    ]
    assert module[1].num_batches_tracked == 0
    assert [own.operation for own in ops.explain(nn.Sequential(nn.InstanceNorm2d(3), nn.Linear(32, 2)), x)] == [
        "instance_norm",
        "linear",
    ]
    assert "second derivative" in ops.explain(module[3:], x[:, :2].repeat(1, 2, 1, 1), penalty=True)[0].reason
    assert "torch.float64" in ops.explain(module.double(), x.double())[0].reason


def test_refusals():
    critic, images = networks.Projection(32, 3, 2), torch.rand(2, 3, 32, 32)
    for message, call in {
        "a row for each": lambda: ops.r1_penalty(critic, images, labels=torch.zeros(3).long()),
        "give a batch": lambda: ops.r1_penalty(critic, images[:0]),
        "one score, or a patch": lambda: ops.r1_penalty(critic.features, images),
        "batch of floats": lambda: ops.wgan_gp_loss(critic, images.byte(), images),
        "one share for each": lambda: ops.wgan_gp_loss(critic, images, images, mix=0.5),
        "give an nn.Module": lambda: ops.r1_penalty(torch.sum, images),
        "score each of the 2": lambda: ops.r1_penalty(nn.Flatten(0), images),
        "give a tensor": lambda: ops.forward(critic, images.numpy()),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
