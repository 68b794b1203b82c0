"""The ops on networks, as pieces of work to time at any size. Building a case checks that all its ways agree."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastlife import ops
from fastlife.devices import CPU
from fastlife.errors import look_up
from fastlife.nn import NETWORKS, pretrained
from fastlife.speed import networks, stock
from fastlife.speed.timing import Case, Work, agree

WEIGHT = 10.0  # of the penalties


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _stock_ways(way: Callable[[torch.memory_format, Any], Work], compiled: bool) -> dict[str, Work]:
    """way(a layout, what to wrap the forward pass in) makes one."""
    ways = {name: way(layout, lambda function: function) for name, layout in stock.LAYOUTS.items()}
    if compiled:
        torch.compiler.reset()  # or earlier cases would use up its limit of recompilations
        ways["compiled"] = way(torch.channels_last, torch.compile(dynamic=False))
    return ways


def _gradients_case(name: str, device: torch.device, ours: Work, others: dict[str, Work], checked: bool) -> Case:
    """Without `checked`, nothing is run, so that each way's memory can be measured alone."""
    results = [_flat(work()) for work in (ours, *others.values()) if checked]
    for theirs in results[1:]:
        agree(results[0], theirs, 1e-2 if device == CPU else 5e-2)  # a rounding flips a few masks; cuDNN uses TF32
    return Case(name, device, ours, others)


def critic_step(
    width: int = 32,
    size: int = 32,
    batch: int = 64,
    channels: int = 3,
    device: torch.device = CPU,
    kind: str = "bare",
    r1: bool = False,
    compiled: bool = False,
    checked: bool = True,
) -> Case:
    """The gradients of WGAN-GP's loss or, with `r1`, of that penalty alone."""
    critic = look_up(networks.CRITICS, "critic", kind)(size, channels, width).to(device)
    real, fake, mix = *torch.rand(2, batch, channels, size, size, device=device), torch.rand(batch, device=device)
    labels = [torch.randint(networks.CLASSES, (batch,), device=device)] if kind == "label" else []

    def way(layout: torch.memory_format, wrap: Any) -> Work:
        own = copy.deepcopy(critic) if kind == "spectral norm" else stock.in_layout(critic, layout)
        x, y = (images.contiguous(memory_format=layout) for images in (real, fake))

        def score(weights: dict[str, Tensor], images: Tensor) -> Tensor:
            arguments = images, *(rows.repeat(len(images) // batch) for rows in labels)
            output = torch.func.functional_call(bare, weights, arguments) if weights else own(*arguments)
            return output.reshape(len(images), -1).mean(1)

        @wrap
        def loss(weights: dict[str, Tensor]) -> Tensor:
            if r1:
                return stock.r1_penalty(lambda images: score(weights, images), x, WEIGHT)
            return stock.critic_loss(lambda images: score(weights, images), x, y, mix, WEIGHT)

        # Spectral norm's weights are worked out once a step, and outside what is compiled.
        normed = {name: layer for name, layer in own.named_children() if parametrize.is_parametrized(layer)}
        bare = networks.bare(size, channels, width).to(device)
        return lambda: torch.autograd.grad(
            loss(
                {f"{name}.{key}": getattr(layer, key) for name, layer in normed.items() for key in ("weight", "bias")}
            ),
            list(own.parameters()),
            materialize_grads=True,
        )

    def ours() -> Sequence[Tensor]:
        if r1:
            loss = ops.r1_penalty(critic, real, WEIGHT, "auto", *labels)
        else:
            loss = ops.wgan_gp_loss(critic, real, fake, mix, WEIGHT, "auto", *labels)
        return torch.autograd.grad(loss, list(critic.parameters()), materialize_grads=True)

    name = f"{'R1' if r1 else 'critic step'}, {kind}, width {width}, {batch} of {size}x{size}x{channels}"
    return _gradients_case(name, device, ours, _stock_ways(way, compiled), checked)


def unet_step(
    width: int = 32,
    size: int = 32,
    batch: int = 64,
    device: torch.device = CPU,
    compiled: bool = False,
    checked: bool = True,
) -> Case:
    unet, times = networks.UNet(3, width).to(device), torch.rand(batch, device=device)
    images, target = torch.randn(2, batch, 3, size, size, device=device)

    def step(module: nn.Module, run: Callable[..., Tensor], x: Tensor) -> Work:
        return lambda: torch.autograd.grad((run(x, times) - target).square().mean(), list(module.parameters()))

    def way(layout: torch.memory_format, wrap: Any) -> Work:
        own = stock.in_layout(unet, layout)
        return step(own, wrap(own), images.contiguous(memory_format=layout))

    ours = step(unet, lambda *inputs: ops.forward(unet, inputs), images)
    name = f"U-Net forward and backward, width {width}, {batch} of {size}x{size}x3"
    return _gradients_case(name, device, ours, _stock_ways(way, compiled), checked)


def pretrained_features(model: str, batch: int, device: torch.device = CPU) -> Case:
    """`model` is a timm name with its side. The baselines have their batch norms folded where the tool does that."""
    from fastlife.deploy.tracing import by_torch
    from fastlife_export.runtime import session

    network, side, *_ = pretrained.create(model, download=False)
    x = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    others: dict[str, Work] = {}
    if device == CPU:
        runner, array = session(by_torch(network, x).SerializeToString()), x.contiguous().numpy()
        others["ONNX Runtime"] = lambda: torch.from_numpy(runner.run(None, {runner.get_inputs()[0].name: array})[0])
    network, x = network.to(device), x.to(device)
    others["channels-last"] = torch.no_grad()(lambda: network(x))
    ours = torch.no_grad()(lambda: ops.forward(network, x))
    for work in others.values():
        agree(ours(), work(), 1e-4 if device == CPU else 1e-2)
    return Case(f"features of {model}, batch {batch}", device, ours, others)


def experts_forward(
    groups: Sequence[int],
    width: int = 32,
    size: int = 32,
    channels: int = 3,
    device: torch.device = CPU,
    compiled: bool = False,
    network: str = "conv",
) -> Case:
    decoder = look_up(NETWORKS, "network", network).decoder
    generators = [networks.as_users_write(decoder(size, channels, width, 100)).to(device) for _ in groups]
    expert = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))[torch.randperm(sum(groups))].to(device)
    z, bank = torch.randn(len(expert), 100, device=device), ops.ExpertBank(generators)

    def way(layout: torch.memory_format, wrap: Any) -> Work:
        return wrap(stock.loop_forward([stock.in_layout(own, layout) for own in generators], z, expert))

    others = {f"loop, {name}": work for name, work in _stock_ways(way, compiled).items()}
    for work in others.values():
        agree(bank(z, expert)[expert.argsort(stable=True)], work(), 1e-3)
    others["vmap"] = stock.vmap_forward(generators, z, expert)
    agree(_flat(rows[:count] for rows, count in zip(others["vmap"](), groups, strict=True)), work().flatten(), 1e-3)
    ours: Work = lambda: bank(z, expert)  # noqa: E731
    if device.type == "cuda":
        ours = stock.in_graph(lambda: bank.unchecked(z, expert), device)
        others = {name: stock.in_graph(work, device) for name, work in others.items()}
    shape = f"{len(groups)} x {groups[0]}" if len(set(groups)) == 1 else f"{len(groups)} ragged, {len(z)} in all"
    return Case(
        f"multi-expert forward, {shape}, {network}, width {width}, {size}x{size}x{channels}", device, ours, others
    )
