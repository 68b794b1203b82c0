"""The pieces of work to time, at any size. Where the two sides compute one value, building the case checks it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastlife
from fastlife import ops
from fastlife.data import Images
from fastlife.data.tensors import tensors
from fastlife.devices import CPU
from fastlife.errors import look_up
from fastlife.learner import Learner
from fastlife.nn import NETWORKS
from fastlife.ops.plain import PixelFlatten, PixelUnflatten, plan
from fastlife.speed import stock
from fastlife.speed.steps import add_expert, first_job
from fastlife.speed.timing import Case, Work
from fastlife.training.graphs import Captured


def agree(ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    if not (error := float((ours - theirs).norm() / theirs.norm())) <= tolerance:
        raise AssertionError(f"fastlife and stock PyTorch differ by {error:.1e}")


def _users(network: nn.Sequential, device: torch.device) -> nn.Sequential:
    """As a user would write it, with PyTorch's own layers and layout."""
    layers = [
        nn.Flatten()
        if type(m) is PixelFlatten
        else nn.Unflatten(1, m.unflattened_size)
        if type(m) is PixelUnflatten
        else m
        for m in network
    ]
    return stock.in_layout(nn.Sequential(*layers), torch.contiguous_format).to(device)


def _flops(network: nn.Module, x: Tensor) -> float:
    """Of one forward pass, done directly."""
    return len(x) * sum(stage.flops for stage in plan(network, x).stages)


def _features(rows: int, columns: int, device: torch.device, shift: float = 0.0) -> Tensor:
    """Like a network's: non-negative, and correlated."""
    mixing = torch.randn(64, columns, device=device) / 8
    return (
        torch.randn(rows, 64, device=device) @ mixing + 0.5 * torch.randn(rows, columns, device=device) + shift
    ).relu()


def critic_step(
    width: int = 32,
    size: int = 32,
    batch: int = 64,
    channels: int = 3,
    device: torch.device = CPU,
    network: str = "conv",
    checked: bool = True,
) -> Case:
    critic = _users(
        look_up(NETWORKS, "network", network).encoder(size, channels, width * size // 32, 1), device
    )  # `width` channels first, then doubling
    real, fake, mix = *torch.rand(2, batch, channels, size, size, device=device), torch.rand(batch, device=device)

    def way(network: nn.Module, loss: Callable[..., Tensor], layout: torch.memory_format) -> Work:
        images, weights = [x.contiguous(memory_format=layout) for x in (real, fake)], list(network.parameters())
        return lambda: torch.autograd.grad(loss(network, *images, mix, 10.0), weights)

    ours = way(critic, ops.wgan_gp_loss, torch.contiguous_format)
    others = {
        name: way(stock.in_layout(critic, layout), stock.critic_loss, layout) for name, layout in stock.LAYOUTS.items()
    }
    if checked:
        found, expected = (torch.cat([g.flatten() for g in work()]) for work in (ours, others["eager"]))
        agree(found, expected, 1e-2 if device == CPU else 5e-2)  # a rounding flips a few masks; cuDNN uses TF32
    name = f"critic step, {network}, width {width}, {batch} of {size}x{size}x{channels}"
    return Case(name, device, ours, others, 10 * _flops(critic, real))


def experts_forward(
    groups: Sequence[int],
    width: int = 32,
    size: int = 32,
    channels: int = 3,
    device: torch.device = CPU,
    compiled: bool = False,
    network: str = "conv",
) -> Case:
    generators = [
        _users(look_up(NETWORKS, "network", network).decoder(size, channels, width, 100), device) for _ in groups
    ]
    expert = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))[torch.randperm(sum(groups))].to(device)
    z, bank = torch.randn(len(expert), 100, device=device), ops.ExpertBank(generators)
    others = {
        f"loop, {name}": stock.loop_forward([stock.in_layout(g, layout) for g in generators], z, expert)
        for name, layout in stock.LAYOUTS.items()
    } | {"vmap": stock.vmap_forward(generators, z, expert)}
    if compiled:
        others["loop, compiled"] = torch.compile(others["loop, channels-last"])
    agree(bank(z, expert)[expert.argsort(stable=True)], others["loop, eager"](), 1e-3)
    shape = f"{len(groups)} x {groups[0]}" if len(set(groups)) == 1 else f"{len(groups)} ragged, {len(z)} in all"
    name = f"multi-expert forward, {shape}, {network}, width {width}, {size}x{size}x{channels}"
    return Case(name, device, lambda: bank(z, expert), others, _flops(generators[0], z))


def distance(rows: int, columns: int, device: torch.device = CPU, peer: Any = None) -> Case:
    """`peer` is a name and a function of the two sets; the default is torchmetrics's way in plain PyTorch."""
    x, y = _features(rows, columns, device), _features(rows, columns, device, 0.1)
    name, function = peer or ("eigenvalues", stock.eigenvalue_distance)
    agree(ops.frechet_distance(x, y), function(x, y), 1e-4)
    return Case(
        f"Fréchet distance, {rows} x {columns}",
        device,
        lambda: ops.frechet_distance(x, y),
        {name: lambda: function(x, y)},
    )


def nearest(sets: int, rows: int, columns: int, device: torch.device = CPU, alike: bool = False) -> Case:
    """With `alike`, the sets are so similar that no bound rules any of them out."""
    known = [_features(2 * rows, columns, device, 0 if alike else 0.2 * i) for i in range(sets)]
    query, index = known[sets // 2][rows:], ops.FrechetIndex()
    for x in known:
        index.add(x[:rows])
    cached = [stock.centred(x[:rows]) for x in known]

    def loop() -> Tensor:
        own = stock.centred(query)
        return torch.stack([stock.small_svd_distance(other, own) for other in cached]).min().cpu()

    agree(torch.tensor(index.nearest(query)[1]), loop(), 1e-6)
    name = f"nearest of {sets} {'alike' if alike else 'distinct'} sets, {rows} x {columns}"
    return Case(name, device, lambda: index.nearest(query), {"loop of small SVDs": loop})


def moments(rows: int, columns: int, device: torch.device = CPU) -> Case:
    x = _features(rows, columns, device)
    agree(ops.Moments.of(x).covariance, x.double().T.cov(), 1e-10)
    others = {"torch.cov": lambda: x.double().T.cov()}
    return Case(f"moments, {rows} x {columns}", device, lambda: ops.Moments.of(x), others, 2.0 * rows * columns**2)


def _taught(
    experts: int, images: int, device: torch.device, method: str = "dts", **settings: Any
) -> tuple[Learner, Images]:
    """A learner with one-step experts, and images for one more task."""
    learner = fastlife.create(method, device=str(device), backbone="none", max_experts=4096, threshold=1e-3, **settings)
    shape = (images, learner.config.size, learner.config.size, learner.config.channels)
    pixels = (np.random.default_rng(i).integers(0, 8, shape, np.uint8) + 248 * i // experts for i in range(experts + 1))
    *earlier, new = (Images(x, [i] * len(x) if method == "cycle-cvae" else None) for i, x in enumerate(pixels))
    for task in earlier:
        add_expert(learner, task)
    return learner, new


def expansion_check(experts: int = 8, images: int = 1000, device: torch.device = CPU, **settings: Any) -> Case:
    learner, new = _taught(experts, images, device, **settings)
    c, features = learner.config, learner.config.parts["features"]
    function = learner.state.extractors[features]
    samplers = filter(None, (memory.sampler() for memory in learner.state.memories))
    generators = [stock.in_layout(sampler.layers, torch.channels_last) for sampler in samplers]

    @torch.no_grad()
    def afresh() -> Tensor:
        own = torch.cat([function(x) for x in tensors(new.pixels, device)])
        inputs = torch.randn(images, generators[0][0].in_features, device=device).split(256)
        drawn = (torch.cat([function(generator(z)) for z in inputs]) for generator in generators)
        return torch.stack([stock.eigenvalue_distance(own, rows) for rows in drawn]).cpu()

    name = f"expansion check, {experts} experts, {images} of {c.size}x{c.size}x{c.channels}, {features}"
    return Case(name, device, lambda: learner.check(new), {"generate, extract and score": afresh})


def our_step(learner: Learner, images: Images) -> tuple[Work, int]:
    """The step that `learn` would repeat on these images, and how many of the student's are real."""
    job = first_job(learner, images)
    return functools.partial(job, job.steps // 2), getattr(
        job.objectives[min(1, len(job.objectives) - 1)].feed, "new", 0
    )


def training_step(experts: int = 3, device: torch.device = CPU, compiled: bool = False, **settings: Any) -> Case:
    """`experts` are replayed while one more is trained."""
    learner, images = _taught(experts, 1024, device, **settings)
    (ours, new), c, pixels = our_step(learner, images), learner.config, torch.from_numpy(images.pixels).to(device)
    ways = {name: (layout, False) for name, layout in stock.LAYOUTS.items()}
    ways |= {"compiled": (torch.channels_last, True)} if compiled else {}
    others: dict[str, Work] = {name: stock.TrainingStep(learner, pixels, new, *way) for name, way in ways.items()}
    if device.type == "cuda":
        others |= {
            f"{name}, graph": Captured(stock.TrainingStep(learner, pixels, new, *way), device)
            for name, way in ways.items()
        }
    name = (
        f"D-TS step, width {c.parts['width']}, {c.parts['batch']} of {c.size}x{c.size}x{c.channels}, {experts} replayed"
    )
    return Case(name, device, ours, others)


def method_step(method: str, device: torch.device = CPU) -> Case:
    """A method's step beside the same recipe on PyTorch's own layers and autograd, in channels-last memory."""
    ours, plain = (our_step(*_taught(3, 1024, device, method, backend=backend))[0] for backend in ("auto", "reference"))
    return Case(f"{method} step", device, ours, {"the recipe on the reference backend": plain})
