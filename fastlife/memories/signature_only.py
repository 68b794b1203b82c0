"""The memory that replays nothing."""

from fastlife.config import Config
from fastlife.memories.contents import Contents
from fastlife.memories.protocol import Memory
from fastlife.nn import Networks
from fastlife.training.adam import Trainable


class SignatureOnly(Trainable, Memory):
    """It still knows its images when they come again."""

    def __init__(self, contents: Contents, config: Config, networks: Networks, first: Memory | None) -> None:
        super().__init__(networks.backend)
        self.contents, self.config = contents, config
