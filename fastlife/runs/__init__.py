"""The run folder. Nothing here imports PyTorch until tensors are read or written."""

from fastlife.runs.folder import FORMAT, RunFolder

__all__ = ["FORMAT", "RunFolder"]
