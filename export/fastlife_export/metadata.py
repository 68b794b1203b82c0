"""Arrays inside the JSON that an ONNX file carries as metadata."""

import base64
from typing import Any

import numpy as np

from .preprocess import Array

ROWS = {"student": "student_rows", "backbone": "backbone_rows"}  # the constants that limit each branch


def pack(array: Array) -> dict[str, Any]:
    """As int8, with one scale for each entry of the first axis."""
    scale = np.abs(array).max(tuple(range(1, array.ndim)), initial=0) / 127 + 1e-12
    values = np.rint(array.T / scale).T.astype("i1")
    return {
        "dtype": "i1",
        "shape": array.shape,
        "scale": [float(f"{value:.5g}") for value in scale],
        "base64": base64.b64encode(values.tobytes()).decode(),
    }


def unpack(packed: dict[str, Any]) -> Array:
    array = np.frombuffer(base64.b64decode(packed["base64"]), packed["dtype"]).reshape(packed["shape"])
    return (array.T * np.float32(packed.get("scale", 1))).T.astype(np.float32)
