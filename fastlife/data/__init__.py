"""Sources of images, and scenarios built from them."""

from fastlife.data.images import Images
from fastlife.data.labels import reconciled
from fastlife.data.sources import Reader

__all__ = ["Images", "Reader", "reconciled"]
