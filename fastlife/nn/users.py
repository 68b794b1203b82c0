"""The user's own modules: checking that each fits its role, and making it ready to train."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastlife.errors import InputError, unknown

ROLES = ("encoder", "decoder", "classifier", "critic", "generator")
PROBE = 3  # rows in the batch that a module is tried on
Shape = tuple[int, ...]


class Contiguous(nn.Module):
    """Gives a module PyTorch's usual layout. Code that calls `view` fails on the channels-last one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.contiguous())


def _use_layer_norm(module: nn.Module) -> None:
    """Batch norm couples the samples, whose gradients the penalty takes one by one. This is WGAN-GP's remedy."""
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, nn.GroupNorm(1, child.num_features, child.eps, child.affine))
        else:
            _use_layer_norm(child)


def copies(given: Mapping[str, nn.Module]) -> nn.ModuleDict:
    """The user's objects are never changed."""
    if not isinstance(given, Mapping):
        raise InputError(f"networks is a {type(given).__name__}; give a dict from roles to modules")
    modules = nn.ModuleDict()
    for role, module in given.items():
        if role not in ROLES:
            raise unknown("role", role, ROLES)
        if not isinstance(module, nn.Module):
            raise InputError(f"the {role} is a {type(module).__name__}; give an instance of torch.nn.Module")
        modules[role] = copy.deepcopy(module).to("cpu", torch.float32).eval()
    if "critic" in modules:
        _use_layer_norm(modules["critic"])
    return modules


@torch.no_grad()
def _output(role: str, module: nn.Module, shape: Shape) -> Tensor:
    x = torch.rand(PROBE, *shape, generator=torch.Generator().manual_seed(0))
    try:
        output = module(x)
    except Exception as error:  # the user's code may raise anything
        cause = str(error).partition("\n")[0]
        raise InputError(f"your {role} cannot take inputs {['n', *shape]}: {cause}") from error
    if not isinstance(output, Tensor) or output.shape[:1] != (PROBE,):
        raise InputError(f"your {role} must return one tensor, with a row for each input")
    return output


def _require_shape(role: str, output: Tensor, shape: Shape, cure: str) -> None:
    if output.shape[1:] != shape:
        raise InputError(f"your {role} gives {['n', *output.shape[1:]]}, not {['n', *shape]}; {cure}")


def _require_images(role: str, output: Tensor, image: Shape) -> None:
    _require_shape(role, output, image, "set size and channels to match it")
    if output.min() < 0 or output.max() > 1:
        raise InputError(f"your {role} gives values outside [0, 1]; end it with a sigmoid")


def _ready(module: nn.Module) -> nn.Module:
    return Contiguous(copy.deepcopy(module))


def encoder(module: nn.Module, image: Shape, latent: int) -> nn.Module:
    output = _output("encoder", module, image)
    _require_shape(
        "encoder", output, (2 * latent,), "it gives means, then log-variances, so set latent to half of that"
    )
    return _ready(module)


def decoder(module: nn.Module, image: Shape, latent: int) -> nn.Module:
    _require_images("decoder", _output("decoder", module, (latent,)), image)
    return _ready(module)


def generator(module: nn.Module, image: Shape, latent: int) -> tuple[nn.Module, int]:
    """Also returns the length of the vectors that it reads: `latent`, or else what one of its layers reads."""
    lengths = [getattr(layer, "in_features", getattr(layer, "in_channels", 0)) for layer in module.modules()]
    failures = []
    for length in dict.fromkeys([latent, *filter(None, lengths)]):
        try:
            output = _output("generator", module, (length,))
        except InputError as error:
            failures.append(error)
        else:
            _require_images("generator", output, image)
            return _ready(module), length
    raise failures[0]


def features(role: str, module: nn.Module, image: Shape) -> tuple[nn.Module, int]:
    """Also returns the number of features that it gives."""
    output = _output(role, module, image)
    _require_shape(role, output, (output[0].numel(),), "end it with nn.Flatten()")
    return _ready(module), output.shape[1]


@torch.no_grad()
def adapter(latent: int, condition: int, outputs: int) -> nn.Linear:
    """From a latent and its condition to what the user's module reads. It starts by passing the latent on."""
    layer = nn.Linear(latent + condition, outputs)
    layer.weight[:, :latent] = torch.eye(outputs, latent)
    return layer
