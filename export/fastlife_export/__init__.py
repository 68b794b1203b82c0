"""Reading images, and running an exported student. Nothing here imports PyTorch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .runtime import Runtime

__all__ = ["Runtime"]


def __getattr__(name: str) -> Any:
    if name != "Runtime":
        raise AttributeError(f"module 'fastlife_export' has no attribute {name!r}")
    from .runtime import Runtime

    return Runtime
