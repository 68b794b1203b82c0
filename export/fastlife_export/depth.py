"""From deep values to 8 bits. A 16-bit file does not say how many of its bits the camera filled."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from .errors import InputError
from .preprocess import Array

DIM = 2**14  # values that stay below this may come from a camera of 14 bits or fewer
MAX_DIM_IMAGES = 1000  # how many images are searched for a brighter value


class Decoded(NamedTuple):
    values: Array  # [..., channels], uint8 or floats in [0, 1]
    peak: int = 0  # the highest value, if the depth had to be assumed


def require_unsigned(values: Array) -> None:
    if values.dtype.kind == "i" and values.min() < 0:
        raise InputError(f"it has negative values, down to {values.min()}: shift them to start at 0")


def scaled(values: Array, white: int) -> Array:
    """Whole numbers from 0 to `white`, as uint8."""
    if white == 65535 and values.shape[-1] > 1:
        return (values >> 8).astype(np.uint8)  # what Pillow makes of 16-bit colour, so that its images agree
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def from_16_bits(values: Array, bits: int | None, full: int = 65535) -> Decoded:
    """`values` is [..., channels]. White is the highest value of `bits` bits, or else `full`."""
    require_unsigned(values)
    peak = int(values[..., :3].max())
    if peak > full:
        raise InputError(f"its values reach {peak:,}, which does not fit 16 bits")
    white = full if bits is None else min(full, 2**bits - 1)
    if peak > white:
        raise InputError(f"its values reach {peak:,}, which does not fit --bits {bits}")
    result = scaled(np.minimum(values, white), white)
    if values.shape[-1] == 4 and values[..., 3].max() > white:  # alpha may fill all 16 bits where colour does not
        result[..., 3:] = scaled(values[..., 3:], full)
    return Decoded(result, peak if bits is None else 0)


class Measured(Protocol):
    @property
    def peak(self) -> int: ...

    def __len__(self) -> int: ...


def of_known_depth[Part: Measured](parts: Iterable[Part], name: str) -> Iterator[Part]:
    """Holds dim parts back until a bright value shows that the source fills its 16 bits. One dark frame is no fault."""
    held: list[Part] = []
    count = 0
    peak = 0
    for part in parts:
        held.append(part)
        count += len(part)
        peak = max(peak, part.peak)
        if not 0 < peak < DIM:
            yield from held
            held = []
            count = 0
        elif count >= MAX_DIM_IMAGES:
            break
    if held:
        likely = max(8, peak.bit_length() + peak.bit_length() % 2)
        raise InputError(
            f"the 16-bit values of {name} reach only {peak:,}, so their depth is unclear; learn with the camera's "
            f"depth, such as --bits {likely}, or with --bits 16 if the pictures are just dark"
        )
