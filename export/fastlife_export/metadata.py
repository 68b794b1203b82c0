"""Arrays inside the JSON that an ONNX file carries as metadata."""

import base64
from typing import Any

import numpy as np

from .preprocess import Array

ROWS = {"student": "student_rows", "backbone": "backbone_rows"}  # the constants that limit each branch


def pack(array: Array, dtype: str = "<f2") -> dict[str, Any]:
    """As float16, or as int8 with one scale for each entry of the first axis."""
    packed: dict[str, Any] = {"dtype": dtype, "shape": array.shape}
    if dtype == "i1":
        scale = np.abs(array).max(tuple(range(1, array.ndim)), initial=0) / 127 + 1e-12
        array, packed["scale"] = np.rint(array.T / scale).T, [float(f"{value:.5g}") for value in scale]
    return packed | {"base64": base64.b64encode(array.astype(dtype).tobytes()).decode()}


def unpack(packed: dict[str, Any]) -> Array:
    array = np.frombuffer(base64.b64decode(packed["base64"]), packed["dtype"]).reshape(packed["shape"])
    return (array.T * np.float32(packed.get("scale", 1))).T.astype(np.float32)
