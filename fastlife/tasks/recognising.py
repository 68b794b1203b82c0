"""What a task teaches of labels, and how well. This is the last moment at which its real images can be asked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from fastlife.data.images import Images
from fastlife.data.tensors import tensors
from fastlife.recognition.head import Head
from fastlife.recognition.tally import Rows, Tallied, Tally
from fastlife.state import State, evaluating
from fastlife.tasks.task import Task
from fastlife.types import Array, Label


def _record(state: State, task: Task, truths: Sequence[Label | None], guesses: Sequence[Label]) -> None:
    """Each class's images, and the results on those that were held out."""
    counts = Counter(str(label) for label in task.images.labels or () if label is not None)
    asked = Counter(map(str, truths))
    right = Counter(str(truth) for truth, guess in zip(truths, guesses, strict=True) if str(truth) == str(guess))
    task.log.record["classes"] = [
        {"label": label, "images": counts[name], "new": name not in task.known_labels}
        | {"held_out": asked[name], "correct": right[name]}
        for label in state.labels
        if (name := str(label)) in counts
    ]


def measure_classifier(state: State, task: Task, held_out: Array) -> None:
    """Of the student's own classifier, on images that no network has drawn."""
    images, guesses = task.images[held_out], []
    if state.student.classifier is not None and len(images):
        with evaluating():
            logits = torch.cat([state.student.classifier(x) for x in tensors(images.pixels, state.device)])
        guesses = [state.labels[index] for index in logits.argmax(1).tolist()]
    _record(state, task, (images.labels or []) if guesses else [], guesses)


def _tally_of(images: Images) -> Tally:
    if isinstance(images, Tallied):
        return images.tally
    tally = Tally()
    for start in range(0, len(images), 512):
        tally.add(images[start : start + 512])
    return tally


def remember_features(state: State, task: Task) -> None:
    """Adds the task's sums to the memory. The held-out images are first tried on a head that has not seen them."""
    tally, name = _tally_of(task.images), task.images.name
    tally.settle()
    memory = state.gaussians.plus(tally.sums(name, task.spellings))
    held_out: Rows = replace(
        tally.waiting, labels=[label and task.spellings.get(label, label) for label in tally.waiting.labels]
    )
    seen = {label for moments in memory.sums.values() for label in moments.labels}
    labels = [label for label in state.labels if str(label) in seen]
    asked, guesses = held_out.where([label in seen for label in held_out.labels]), []
    if asked:
        guesses = [labels[index] for index in Head(memory, labels)(asked.features)["logits"].argmax(1).tolist()]
    state.gaussians = memory.plus(held_out.sums(name))
    _record(state, task, asked.labels, guesses)
    _note_neighbours(state, task)


def _note_neighbours(state: State, task: Task) -> None:
    """The earlier classes that each new one has come close to."""
    index = {str(label): position for position, label in enumerate(state.labels)}
    for entry in task.log.record["classes"]:
        if entry["new"] and task.known_labels:
            neighbours = (state.labels[other] for other in state.head().neighbours(index[str(entry["label"])]))
            entry["close_to"] = [label for label in neighbours if str(label) in task.known_labels]
