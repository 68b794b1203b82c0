"""What the methods, the memories and the export need of a student."""

from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from fastlife.config import Config
from fastlife.nn import Network, Networks
from fastlife.replay.batches import Batches
from fastlife.students.prior import Prior
from fastlife.training.objective import Objective


class Fit(NamedTuple):
    loss: Tensor  # [n]
    error: Tensor  # [n] of the reconstruction
    output: Tensor


class Student(Protocol):
    """A `Trainable` module. Its latent is all that its decoder reads: z, and then any condition."""

    Settings: ClassVar[type]
    decoder: Network
    classifier: Network | None
    expert_head: Network  # from z to a logit for each expert id
    prior: Prior
    z_width: int
    optimiser_states: dict[str, dict[str, Tensor]]

    def __init__(self, config: Config, networks: Networks) -> None: ...

    @property
    def latent_width(self) -> int: ...

    @property
    def trains_classifier(self) -> bool:
        """Whether `objective` trains the classifier too."""

    @property
    def reads_labels(self) -> bool:
        """Whether its decoder does, which then needs its classifier even beside a backbone."""

    def grow(self, experts: int, labels: int) -> None:
        """Makes a place for every expert id below `experts`, and for that many labels."""

    def retire(self, expert: int) -> None:
        """Never names this expert again."""

    def ignore(self, labels: list[int]) -> None:
        """These labels are never shown to the decoder."""

    def encode(self, images: Tensor, sampled: bool = False) -> Tensor:
        """The latent's mean, or a draw from its posterior."""

    def elbo(self, images: Tensor, expert: Tensor, label: Tensor | None, progress: Tensor | None = None) -> Fit:
        """The negative ELBO. Without `label`, a student that needs one infers it."""

    def objective(self, batches: Batches) -> Objective: ...
