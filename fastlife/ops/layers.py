"""The layers that the kernels know. Each gives its output's shape, and can also run in PyTorch."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, ...]  # with the batch


class NotPlain(Exception):
    """Says why something cannot run on the kernels."""


class Layer:
    shares_memory = False  # whether PyTorch's output is a view of the input
    origin = operation = ""  # the submodule and the function that it came from, for `explain`

    def size(self, size: Size) -> Size:
        return size

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass
class Convolution(Layer):
    weight: Tensor  # as PyTorch has it
    bias: Tensor | None
    stride: int
    pad: int
    groups: int = 1
    up: bool = False  # transposed
    extra: tuple[int, int] = (0, 0)  # a transposed convolution's output padding

    def size(self, size: Size) -> Size:
        small, big, *kernel = self.weight.shape
        inputs, outputs = (small, big * self.groups) if self.up else (big * self.groups, small)
        if len(size) != 4 or size[1] != inputs:
            raise NotPlain("its input is not a batch of images that fits it")
        if self.up:
            sides = [(size[2 + i] - 1) * self.stride - 2 * self.pad + kernel[i] + self.extra[i] for i in (0, 1)]
        else:
            sides = [(size[2 + i] + 2 * self.pad - kernel[i]) // self.stride + 1 for i in (0, 1)]
        if min(sides) < 1 or max(self.extra) >= self.stride:
            raise NotPlain("its kernel or its output padding does not fit")
        return size[0], outputs, *sides

    def __call__(self, x: Tensor) -> Tensor:
        if self.up:
            return F.conv_transpose2d(x, self.weight, self.bias, self.stride, self.pad, self.extra, self.groups)
        return F.conv2d(x, self.weight, self.bias, self.stride, self.pad, groups=self.groups)


@dataclass
class Dense(Layer):
    weight: Tensor
    bias: Tensor | None

    def size(self, size: Size) -> Size:
        if self.weight.ndim != 2 or size[1:] != self.weight.shape[1:]:
            raise NotPlain("its input is not [n, features]")
        return size[0], len(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass
class Activation(Layer):
    name: str  # leaky, sigmoid, tanh or silu
    slope: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.name == "leaky":
            return F.leaky_relu(x, self.slope) if self.slope else F.relu(x)
        return getattr(F, self.name)(x)


@dataclass
class BatchNorm(Layer):
    """In eval mode."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.weight, self.bias, eps=self.epsilon)


@dataclass
class GroupNorm(Layer):
    groups: int
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float

    def size(self, size: Size) -> Size:
        if len(size) != 4 or size[1] % self.groups:
            raise NotPlain("its input is not a batch of images that fits it")
        return size

    def __call__(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.groups, self.weight, self.bias, self.epsilon)


@dataclass
class Add(Layer):
    """A skip link of the same shape."""

    other: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.other


class Shift(Add):
    """A bias that is added apart from its layer: [1, channels, 1, 1], or [1, features]."""


class Pool(Layer):
    """The mean of each 2x2 block."""

    def size(self, size: Size) -> Size:
        if len(size) != 4 or min(size[2:]) < 2:
            raise NotPlain("its input is not a batch of images that fits it")
        return *size[:2], size[2] // 2, size[3] // 2

    def __call__(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 2)


@dataclass
class MaxPool(Layer):
    side: int
    stride: int
    pad: int

    def size(self, size: Size) -> Size:
        if len(size) != 4 or min(size[2:]) + 2 * self.pad < self.side or not 0 <= 2 * self.pad <= self.side:
            raise NotPlain("its input is not a batch of images that fits it")
        return *size[:2], *((extent + 2 * self.pad - self.side) // self.stride + 1 for extent in size[2:])

    def __call__(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.side, self.stride, self.pad)


class Upsample(Layer):
    """Each pixel becomes a 2x2 block."""

    def size(self, size: Size) -> Size:
        if len(size) != 4:
            raise NotPlain("its input is not a batch of images")
        return *size[:2], 2 * size[2], 2 * size[3]

    def __call__(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2)


@dataclass
class Reshape(Layer):
    to: Size
    shares_memory = True

    def size(self, size: Size) -> Size:
        return self.to

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(self.to)


@dataclass
class Permute(Layer):
    order: tuple[int, ...]
    shares_memory = True

    def size(self, size: Size) -> Size:
        return tuple(size[axis] for axis in self.order)

    def __call__(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


class Contiguous(Layer):
    shares_memory = True

    def __call__(self, x: Tensor) -> Tensor:
        return x.contiguous()


def _block_sums(weight: Tensor) -> Tensor:
    """The kernel, convolved with a 2x2 block of ones."""
    weight = F.pad(weight, (1, 0)) + F.pad(weight, (0, 1))
    return F.pad(weight, (0, 0, 1, 0)) + F.pad(weight, (0, 0, 0, 1))


def joined(first: Layer, second: Layer) -> list[Layer] | None:
    """A cheaper way to get the same result from a convolution next to a change of size, if there is one.

    A 3x3 convolution and the pooling after it are one 4x4 convolution of stride 2. After upsampling, it is the
    transpose of one. A 1x1 convolution moves to the smaller image.
    """
    if isinstance(first, Convolution) and isinstance(second, Pool):
        convolution = first
    elif isinstance(first, Upsample) and isinstance(second, Convolution):
        convolution = second
    else:
        return None
    geometry = (*convolution.weight.shape[2:], convolution.stride, convolution.pad, convolution.groups, convolution.up)
    if geometry == (1, 1, 1, 0, 1, False):
        return [second, first]
    if geometry != (3, 3, 1, 1, 1, False):
        return None
    weight = _block_sums(convolution.weight)
    if convolution is first:
        return [replace(convolution, weight=weight / 4, stride=2)]
    return [replace(convolution, weight=torch.flip(weight, (2, 3)).transpose(0, 1), stride=2, up=True)]
