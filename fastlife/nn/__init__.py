"""Networks. They take shapes, and know nothing of runs or settings."""

from fastlife.nn.families import NETWORKS, Family
from fastlife.nn.growing import pad_to
from fastlife.nn.network import Network, bank
from fastlife.nn.roles import Networks

__all__ = ["NETWORKS", "Family", "Network", "Networks", "bank", "pad_to"]
