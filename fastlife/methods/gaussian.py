"""Recognition alone: a frozen backbone, and a Gaussian for each class of its features. It has no generator."""

from fastlife.methods.method import Method
from fastlife.state import MethodParts, State
from fastlife.tasks.admission import register_labels
from fastlife.tasks.recognising import remember_features
from fastlife.tasks.task import Task
from fastlife.training.trainer import Trainer


def gaussian(state: State, task: Task, trainer: Trainer) -> None:
    """Nothing is trained: the head is worked out from the sums when it is needed."""
    register_labels(state.labels, task.images.labels or [])
    with task.log.timing("sums"):
        remember_features(state, task)
    task.log.record |= {"images": len(task.images), "decision": "add", "expert": None, "scores": [], "experts": []}


METHOD = Method(gaussian, defaults={"expert": "none"}, parts=MethodParts(generative=False), takes_backbone=True)
