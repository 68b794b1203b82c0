"""What a method is: one function that learns a task, and the settings and parts that go with it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastlife.config import NoSettings
from fastlife.data.images import Images
from fastlife.growth.change_points import Chunk
from fastlife.growth.check import Check
from fastlife.state import MethodParts, State
from fastlife.tasks.task import Task
from fastlife.training.trainer import Trainer

PHOTO_STUDENT = {"likelihood": "spectral", "latent": 128, "prior_rank": 64}
PHOTO_GANS = PHOTO_STUDENT | {"whitened_critic": True}
PHOTOS = PHOTO_GANS | {"expert": "flow"}
# The thesis's training and networks, which the `paper` presets share.
THESIS = {
    "epochs": 20.0, "min_steps": 1, "max_steps": 10**7, "schedule": False, "penalty": 10.0,
    "learning_rate": 2e-4, "expert_learning_rate": 2e-4, "critic_learning_rate": 2e-4,
    "network": "thesis", "latent": 100, "expert_latent": 100, "kl_weight": 1.0, "expert_kl_weight": 1.0,
    "prior": "zero", "augment": 0.0, "distil": 0.0, "echo": 0.0, "min_new_share": 0.0, "max_experts": 4096,
    "classifier": "reader", "smoothing": 0.0, "private": False,
}  # fmt: skip
# Chapters 5 and 6 compare Inception's features, and label replay with solvers.
THESIS_TEACHER = THESIS | {"features": "inception_v3.tv_in1k", "conditional": False, "solvers": True}


@dataclass(frozen=True)
class Method:
    learn: Callable[[State, Task, Trainer], None]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the settings that it changes
    for_photos: Mapping[str, Any] = field(default_factory=dict)  # what it changes on top if the images call for it
    paper: Mapping[str, Any] | None = None  # what its `paper` preset changes on top
    settings: type = NoSettings  # its own
    parts: MethodParts = field(default_factory=MethodParts)
    check: Callable[[State, Images], Check] = State.check  # as `learn` does it
    chunks: Callable[[State, Iterable[Images]], Iterable[Chunk]] | None = None  # cuts a stream into its tasks
    needs_labels: bool = False  # on every image
    translates: bool = False
    takes_backbone: bool = False  # unless the user says otherwise
