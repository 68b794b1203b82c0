"""Memories: what replays the past. To add a kind of expert, write a `Memory` and name it in `EXPERTS`."""

from fastlife.memories.collection import Memories
from fastlife.memories.flow import FlowExpert
from fastlife.memories.gan import GanExpert
from fastlife.memories.protocol import Memory
from fastlife.memories.replay import Replay
from fastlife.memories.signature_only import SignatureOnly
from fastlife.memories.vae import VaeExpert

EXPERTS: dict[str, type[Memory]] = {"gan": GanExpert, "flow": FlowExpert, "vae": VaeExpert, "none": SignatureOnly}

__all__ = ["EXPERTS", "Memories", "Memory", "Replay"]
