from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def empty(shape: tuple[int, ...], /) -> _Array: ...
def down(
    x: _Array,
    weight: _Array,
    out: _Array,
    bias: _Array | None,
    mask: _Array | None,
    expert: _Array | None,
    stride: int,
    pad: int,
    activation: int,
    slope: float,
    threads: int,
    /,
) -> None: ...

up = down

def weight_gradient(big: _Array, small: _Array, out: _Array, stride: int, pad: int, threads: int, /) -> None: ...
def column_sums(x: _Array, out: _Array, threads: int, /) -> None: ...
def gram(a: _Array, b: _Array | None, shift: _Array | None, out: _Array, threads: int, /) -> None: ...
def adam(
    weights: _Array, moments: _Array, gradient: _Array, rates: _Array, beta1: float, beta2: float, threads: int, /
) -> None: ...
def peak_flops(threads: int, /) -> float: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
