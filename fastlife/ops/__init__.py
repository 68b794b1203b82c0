"""The fast ops. Each takes `backend="auto" | "reference" | "cpp" | "triton"` and works on your own modules."""

from fastlife.ops.backends import record_backends
from fastlife.ops.bank import ExpertBank
from fastlife.ops.explaining import explain
from fastlife.ops.frechet import FrechetIndex, frechet_distance
from fastlife.ops.moments import Moments
from fastlife.ops.network import forward
from fastlife.ops.penalty import r1_penalty, wgan_gp_loss

__all__ = [
    "ExpertBank",
    "FrechetIndex",
    "Moments",
    "explain",
    "forward",
    "frechet_distance",
    "r1_penalty",
    "record_backends",
    "wgan_gp_loss",
]
