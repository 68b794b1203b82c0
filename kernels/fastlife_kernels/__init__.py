"""fastlife's kernels: `cpp` for the CPU and `gpu` for Triton. Tensors in, tensors out.

Both modules have the same functions. `fastlife.ops.reference` specifies what they compute.
"""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("leaky", "sigmoid", "tanh")


class Epilogue(NamedTuple):
    """What a convolution does to its output. The default does nothing."""

    bias: Tensor | None = None  # [experts, channels]
    activation: str = "leaky"
    slope: float = 1.0
    mask: Tensor | None = None  # replaces the activation: scale by `slope` where this is not positive
    skip: Tensor | None = None  # shaped like the output, and added with the bias


class Norm(NamedTuple):
    """Group norm, and the activation after it."""

    groups: int
    epsilon: float
    silu: bool = False
    slope: float = 1.0  # of a leaky ReLU, where there is no SiLU
