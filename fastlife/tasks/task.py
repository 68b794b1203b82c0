"""What a method is asked to learn."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from fastlife.data.images import Images
from fastlife.training.trainer import Log
from fastlife.types import Label


@dataclass
class Task:
    """A set of images or, in a stream, one chunk of it."""

    images: Images
    log: Log
    steps: int | None = None  # as the user asked; in a stream, for all of it
    withhold: Sequence[Label] = ()
    ends_domain: bool = True  # false for a chunk that more of the same kind will follow
    stream_length: int | None = None  # where it is known
    known_labels: Set[str] = frozenset()  # before this task
    spellings: Mapping[str, str] = field(default_factory=dict)  # of labels that were taken for known ones
