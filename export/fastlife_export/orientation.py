"""Turning a picture upright by its EXIF orientation."""

from typing import Any

from PIL import ExifTags, Image

from .preprocess import Array

TRANSPOSED = (5, 6, 7, 8)
THEN_MIRRORED = (2, 3, 6, 7)
THEN_UPSIDE_DOWN = (3, 4, 7, 8)


def orientation_of(image: Image.Image) -> Any:
    if not image.info:
        return None
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF fails in many ways, and none of them harms the pixels
        return None


def upright(values: Array, orientation: Any) -> Array:
    """`values` is [height, width, channels]."""
    if orientation in TRANSPOSED:
        values = values.swapaxes(0, 1)
    if orientation in THEN_MIRRORED:
        values = values[:, ::-1]
    if orientation in THEN_UPSIDE_DOWN:
        values = values[::-1]
    return values
