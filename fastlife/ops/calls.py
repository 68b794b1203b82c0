"""Reading a call of a PyTorch function as a layer.

A reader takes the function's arguments, with the shape of the first in its place. It returns the layer, or None for a
call that changes nothing, or it raises `NotPlain`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife.ops import layers
from fastlife.ops.layers import Layer, NotPlain, Size

Reader = Callable[..., Layer | None]


def _pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[-1]) if isinstance(value, (tuple, list)) else (value, value)


def _convolution(
    size: Size,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> layers.Convolution:
    if isinstance(padding, str):
        padding = [(side - 1) / 2 if padding == "same" else 0 for side in weight.shape[2:]]
    strides, pads = _pair(stride), _pair(padding)
    if _pair(dilation) != (1, 1) or strides[0] != strides[1] or pads != (int(pads[0]), int(pads[0])):
        raise NotPlain("it has dilation, or an uneven stride or padding")
    return layers.Convolution(weight, bias, strides[0], int(pads[0]), groups)


def _transposed(
    size: Size,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Layer:
    layer = _convolution(size, weight, bias, stride, padding, dilation, groups)
    layer.up, layer.extra = True, _pair(output_padding)
    return layer


def _leaky(size: Size, negative_slope: float = 0.01, inplace: bool = False) -> Layer:
    if negative_slope < 0:
        raise NotPlain("its slope is negative")
    return layers.Activation("leaky", float(negative_slope))


def _activation(name: str, slope: float = 1.0) -> Reader:
    return lambda size, inplace=False: layers.Activation(name, slope)


def _batch_norm(
    size: Size,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Layer:
    if training or running_mean.shape != size[1:2]:
        raise NotPlain("batch norm is not in eval mode")
    return layers.BatchNorm(running_mean, running_var, weight, bias, eps)


def _group_norm(
    size: Size, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Layer:
    return layers.GroupNorm(num_groups, weight, bias, eps)


def _add(size: Size, other: Any) -> Layer:
    if isinstance(other, Tensor) and other.shape == size:
        return layers.Add(other)
    if isinstance(other, Tensor) and len(size) > 1 and other.shape == (1, size[1], *[1] * (len(size) - 2)):
        return layers.Shift(other)
    raise NotPlain("it adds neither a skip link nor a bias")


def _pool(
    size: Size,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Layer:
    geometry = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding)
    if geometry != ((2, 2), (2, 2), (0, 0)) or ceil_mode or divisor_override:
        raise NotPlain("it does not take the means of 2x2 blocks")
    return layers.Pool()


def _max_pool(
    size: Size, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **others: Any
) -> Layer:
    if torch.is_grad_enabled():
        raise NotPlain("its kernel has no backward pass")
    pairs = [_pair(value) for value in (kernel_size, stride or kernel_size, padding)]
    if any(first != second for first, second in pairs) or _pair(dilation) != (1, 1) or any(others.values()):
        raise NotPlain("it has uneven windows, dilation or ceil_mode")
    return layers.MaxPool(*(first for first, _ in pairs))


def _upsample(own: Size, /, scale_factor: Any = None, mode: str = "nearest", **others: Any) -> Layer:
    if _pair(scale_factor) != (2, 2) or mode != "nearest" or any(others.values()):
        raise NotPlain("it is not nearest-neighbour upsampling by 2")
    return layers.Upsample()


def _dropout(size: Size, p: float = 0.5, training: bool = True, inplace: bool = False) -> None:
    if training and p:
        raise NotPlain("dropout is not in eval mode")


def _reshaping(function: Callable[..., Tensor]) -> Reader:
    def read(size: Size, /, *arguments: Any, **options: Any) -> Layer:
        result = function(torch.empty(size, device="meta"), *arguments, **options)
        if result.dtype != torch.get_default_dtype():
            raise NotPlain("it changes the dtype")
        return layers.Reshape(tuple(result.shape))

    return read


def _permute(size: Size, *order: Any) -> Layer:
    order = tuple(order[0]) if len(order) == 1 and not isinstance(order[0], int) else order
    if order not in ((0, 2, 3, 1), (0, 3, 1, 2)) or len(size) != 4:
        raise NotPlain("it does not move the channels of images")
    return layers.Permute(order)


_RESHAPING = (
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.unflatten, torch.squeeze, torch.unsqueeze),
)
READERS: dict[Any, Reader] = {
    torch.conv2d: _convolution,
    torch.conv_transpose2d: _transposed,
    F.linear: lambda size, weight, bias=None: layers.Dense(weight, bias),
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
    F.avg_pool2d: _pool,
    F.max_pool2d: _max_pool,
    F.interpolate: _upsample,
    F.silu: _activation("silu"),
    Tensor.permute: _permute,
    Tensor.contiguous: lambda size: layers.Contiguous(),
    **dict.fromkeys([F.leaky_relu, F.leaky_relu_], _leaky),
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _activation("leaky", 0.0)),
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid], _activation("sigmoid")),
    **dict.fromkeys([torch.tanh, Tensor.tanh], _activation("tanh")),
    **dict.fromkeys([torch.add, Tensor.add, Tensor.add_], _add),
    **dict.fromkeys([F.dropout, F.dropout2d], _dropout),
    **{function: _reshaping(function) for function in _RESHAPING},
}
# Where PyTorch runs these, a penalty still has no use for their second derivative.
PIECEWISE_LINEAR = {F.avg_pool2d, F.adaptive_avg_pool2d, F.max_pool2d}
# The layout of their input decides whether these give a view of it or a copy.
VIEW_OR_COPY = {*_RESHAPING, Tensor.contiguous, Tensor.reshape_as, Tensor.ravel, torch.ravel}
_OPERATORS_IN_PLACE = {"__setitem__", "__set__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
}


def read(function: Any, size: Size, arguments: tuple[Any, ...], options: dict[str, Any]) -> Layer | None:
    try:
        return READERS[function](size, *arguments, **options)
    except TypeError as error:
        raise NotPlain("the kernels do not know one of its options") from error


def _named_in_place(name: str) -> bool:
    return name in _OPERATORS_IN_PLACE if name.endswith("__") else name.endswith("_")


def written(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What the call changes in place, if anything."""
    if options.get("inplace") or _named_in_place(getattr(function, "__name__", "")):
        return arguments[0] if arguments else None
    if function is F.batch_norm and options.get("training"):
        return arguments[1:3]  # the running statistics
    return options.get("out")
