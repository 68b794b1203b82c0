"""The fast ops. Each takes `backend="auto" | "reference" | "cpp" | "triton"` and works on your own modules."""

from fastlife.ops.backends import record_backends
from fastlife.ops.bank import ExpertBank
from fastlife.ops.chain import forward
from fastlife.ops.frechet import FrechetIndex, frechet_distance
from fastlife.ops.moments import Moments
from fastlife.ops.penalty import wgan_gp_loss

__all__ = ["ExpertBank", "FrechetIndex", "Moments", "forward", "frechet_distance", "record_backends", "wgan_gp_loss"]
