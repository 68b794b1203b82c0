"""Data, learners and judges for the protocols."""

import functools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import fastlife
from fastlife.data import Images, Reader, scenarios
from fastlife.learner import Learner

FILES = {
    "mnist": ["mnist"],
    "fashion-mnist": ["fashion-mnist", "/usr/share/datasets/fashion-mnist"],  # the second is Debian's package
    "cifar10": ["cifar10/cifar10-subset.npz"],
    "whole-cifar10": ["whole-cifar10"],
    "omniglot": ["omniglot/omniglot.npz"],
    "facades-label": ["facades/label"],
    "facades-photo": ["facades/photo"],
}
PACS_DOMAINS = "art_painting", "cartoon", "photo", "sketch"
EXTRACTOR = "resnet18@64"  # of every Fréchet distance


def data_path(name: str) -> Path:
    return Path(os.environ.get("FASTLIFE_DATA", "data"), name)


def locate(name: str) -> Path | str:
    """Under FASTLIFE_DATA, or else the name, which fastlife downloads."""
    return next((path for path in map(data_path, FILES[name]) if path.exists()), name.removeprefix("whole-"))


@functools.cache
def read(name: str, split: str, size: int = 32, channels: int = 3) -> Images:
    return Reader(size, channels).read(locate(name), not name.startswith("facades"), split, name=name)


@functools.cache
def photographs() -> Images:
    """Caltech-101 and PACS but for its sketches, without their labels."""
    root = data_path("photos")
    folders = (root / name for name in ("caltech101", "pacs/photo", "pacs/art_painting", "pacs/cartoon"))
    return Reader().read([folder / split for folder in folders for split in ("test", "train")])


@dataclass
class Trial:
    """One run's options. With `validate`, the last sixth of each training set stands in for its test set."""

    method: str | None = None
    seed: int = 0
    steps: int | None = None
    minutes: float | None = None
    photos: int | None = None
    device: str = "cpu"
    validate: bool = False
    brief: bool = False  # the protocol's quick form
    settings: dict[str, Any] = field(default_factory=dict)

    def data(self, name: str, channels: int = 3) -> tuple[Images, Images]:
        train = read(name, "train", 32, channels)
        if self.validate:
            return train[: -len(train) // 6], train[-len(train) // 6 :]
        return train, read(name, "test", 32, channels)

    def four(self) -> list[tuple[Images, Images]]:
        """MNIST, Fashion, IFashion and RMNIST."""
        mnist, fashion = self.data("mnist"), self.data("fashion-mnist")
        return [mnist, fashion, tuple(map(scenarios.inverted, fashion)), tuple(map(scenarios.mirrored, mnist))]

    def learner(self, method: str, **settings: Any) -> Learner:
        settings = {"backbone": "none"} | settings | self.settings
        return fastlife.create(self.method or method, device=self.device, seed=self.seed, **settings)

    def judge(self, images: Images) -> Learner:
        """A classifier trained on these images alone, always with the same settings."""
        judge = fastlife.create(
            "finetune",
            device=self.device,
            seed=self.seed,
            channels=images.pixels.shape[3],
            augment=0.5,
            student_width=2,
        )
        judge.learn(images, True, steps=1500)
        return judge


def accuracy(learner: Learner, images: Images, **how: Any) -> float:
    guesses = learner.predict(images, **how)
    return 100 * sum(guess == label for guess, label in zip(guesses, images.labels, strict=True)) / len(images)


def generated(learner: Learner, tensor: Any, labels: Any) -> Images:
    return replace(learner.reader.read(tensor), labels=labels)
