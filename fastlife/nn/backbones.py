"""Frozen pretrained networks, which turn a photo into an embedding of unit length."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife.errors import InputError
from fastlife.nn import pretrained, users
from fastlife.precision import full_precision

# A run keeps the name on the right, which includes the weights' tag and the side in pixels.
NAMED = {
    "small": "mobilenetv4_conv_small.e2400_r224_in1k@256",
    "accurate": "vit_small_patch14_dinov2.lvd142m@224",
}
OWN_MODULE = "module"  # what a run records in place of the user's
CPU_PIXELS, GPU_PIXELS = 2**19, 2**23  # in one batch. On a CPU, a small one stays in the cache


class Pooled(nn.Module):
    """A timm model's own pooled features."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class RootOfMeans(nn.Module):
    """The mean of each channel of the last feature map. Their square roots are closer to Gaussian.

    A MobileNet's head is left out: it is half of the weights, and keeps little but ImageNet's classes.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        for name in ("conv_head", "norm_head"):
            delattr(model, name)

    def forward(self, x: Tensor) -> Tensor:
        return (self.model.forward_features(x).mean((2, 3)) + 1e-4).sqrt()  # type: ignore[operator]


class ClassAndPatches(Pooled):
    """A vision transformer's class token and its mean patch token, at equal length."""

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.model.forward_features(x)  # type: ignore[operator]
        return torch.cat([F.normalize(tokens[:, 0]), F.normalize(tokens[:, 1:].mean(1))], 1)


READOUTS = {"mobilenetv4_conv_small": RootOfMeans, "vit_small_patch14_dinov2": ClassAndPatches}


def _fold_batch_norms(model: nn.Module) -> None:
    """In timm's MobileNets, each follows its convolution and holds the activation."""
    for parent in list(model.modules()):
        for (first, convolution), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if type(convolution) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(convolution, norm))
                setattr(parent, second, norm.act)


def stretched(images: Tensor, side: int) -> Tensor:
    """With the bicubic filter of `fastlife_export.preprocess.view`, but not rounded."""
    return F.interpolate(images, side, mode="bicubic", antialias=True).clamp(0, 1)


class Backbone(nn.Module):
    """It reads colour images in [0, 1] of its own side. `embed` takes any."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Module, side: int, mean: tuple[float, ...], deviation: tuple[float, ...]) -> None:
        super().__init__()
        self.network, self.side = network.eval().requires_grad_(False), side
        self.traceable = isinstance(network, RootOfMeans)  # whether `deploy.tracing` can write it by itself
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(1, 3, 1, 1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.network((images - self.mean) / self.deviation).float())

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """NCHW, as floats or as uint8, to [n, d] on the backbone's device."""
        device, parts = self.mean.device, []
        with full_precision():
            for x in images.split(max(1, (CPU_PIXELS if device.type == "cpu" else GPU_PIXELS) // self.side**2)):
                x = x.to(device) / 255 if x.dtype == torch.uint8 else x.to(device)
                if x.shape[2:] != (self.side, self.side):
                    x = stretched(x, self.side)
                parts.append(self(x.expand(-1, 3, -1, -1)))
        return torch.cat(parts)


def pinned(name: str) -> str:
    try:
        return NAMED.get(name) or pretrained.pinned(name)
    except InputError as error:
        raise InputError(
            f"the backbone {name!r} is not auto, none, accurate or a timm model with an optional @side"
        ) from error


def from_timm(name: str, download: bool) -> Backbone:
    """Without `download`, its weights are random until a run's are loaded."""
    try:
        model, side, mean, deviation = pretrained.create(name, download)
    except pretrained.WeightsError as error:
        raise InputError(
            f"{error}, or learn without a pretrained network: --backbone none, with any method but gaussian"
        ) from error
    readout = READOUTS.get(name.partition("@")[0].partition(".")[0], Pooled)
    if readout is RootOfMeans:
        _fold_batch_norms(model)
    return Backbone(readout(model), side, mean, deviation)


def from_module(module: nn.Module, side: int) -> Backbone:
    network, _ = users.features("backbone", copy.deepcopy(module).to("cpu", torch.float32).eval(), (3, side, side))
    return Backbone(network, side, (0.0,) * 3, (1.0,) * 3)
