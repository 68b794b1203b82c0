"""All that a learner knows, and its conversion to and from JSON and tensors."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fastlife.config import Config
from fastlife.data import Reader
from fastlife.data.images import Images, Label
from fastlife.errors import InputError
from fastlife.ops import backends
from fastlife.parts import features
from fastlife.parts.student import Student
from fastlife.parts.teacher import Teacher
from fastlife.runs import RunFolder
from fastlife.training import draws


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise InputError(f"there is no GPU cuda:{number}, as PyTorch sees {torch.cuda.device_count()}; use device cpu")
    return torch.device("cuda", number)


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class State:
    def __init__(self, config: Config, device: str, backend: str, own_features: features.Extractor | None) -> None:
        self.config, self.device, self.backend = config, choose_device(device), backend
        backends.choose(backend, torch.empty(0, device=self.device))
        self.reader = Reader(config.size, config.channels)
        self.origins: set[str] = set()  # the saved states that this one descends from
        self._extractors = (
            {} if own_features is None else {config.features: features.extractor(own_features, self.device)}
        )
        self._reset()

    def _reset(self) -> None:
        self.labels: list[Label] = []
        self.tasks: list[dict[str, Any]] = []
        self.sources: dict[str, int] = {}  # by fingerprint, how many of a source's images have been learnt
        self.lessons = 0  # tasks or chunks learnt; it keys the random numbers
        self.optimiser_states: dict[str, dict[str, Tensor]] = {}
        with self.seeded("start"):
            self.student, self.teacher = Student(self.config), Teacher(self.config)
            self.modules = nn.ModuleDict({"student": self.student, "teacher": self.teacher} | self.own_modules())
        self.modules.to(self.device)

    def seeded(self, *key: object) -> AbstractContextManager[None]:
        return draws.seeded(self.device, self.config.seed, *key)

    def own_modules(self) -> dict[str, nn.Module]:
        """What a method keeps beside the student and the teacher."""
        return {}

    def extractor(self, name: str) -> features.Extractor:
        name = features.pinned(name)
        if name not in self._extractors:
            self._extractors[name] = features.extractor(name, self.device)
        return self._extractors[name]

    def pin_features(self) -> None:
        """Signatures are only comparable under one network, so the run names its weights."""
        name, pinned = self.config.features, features.pinned(self.config.features)
        self.config = dataclasses.replace(self.config, features=pinned)
        for domain in self.teacher.domains:
            domain.signature = {pinned if key == name else key: moments for key, moments in domain.signature.items()}

    def note_learnt(self, images: Images, count: int) -> None:
        """Records that the first `count` of these images have been learnt."""
        if count < len(images):
            self.sources[images.fingerprint(ordered=True)] = count
        else:
            self.sources |= dict.fromkeys([images.fingerprint(), images.fingerprint(bare=True)], count)

    def count_learnt(self, images: Images) -> int:
        return self.sources.get(images.fingerprint()) or self.sources.get(images.fingerprint(ordered=True), 0)

    def grow(self) -> None:
        """Gives every head a place for each expert and label."""
        self.student.grow(len(self.teacher.domains), len(self.labels))
        if self.config.solvers and self.labels:
            self.teacher.grow_solvers(len(self.labels))

    def _weights(self) -> dict[str, Tensor]:
        return dict(self.modules.named_parameters()) | dict(self.modules.named_buffers())

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A copy on the CPU."""
        description = {
            "config": dataclasses.asdict(self.config),
            "labels": self.labels,
            "tasks": self.tasks,
            "sources": self.sources,
            "lessons": self.lessons,
            "teacher": self.teacher.describe(),
            "parameters": {
                name: sum(p.numel() for p in self.modules[name].parameters()) for name in ("student", "teacher")
            },
        }
        groups = {"weights": self._weights(), "signatures": self.teacher.signatures()}
        groups |= {f"optimisers/{name}": state for name, state in self.optimiser_states.items()}
        tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
        copies = {n: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()}
        return copy.deepcopy(description), copies

    def restore(self, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self._reset()
        self.config = dataclasses.replace(self.config, features=description["config"]["features"])
        self.labels, self.tasks, self.lessons = description["labels"], description["tasks"], description["lessons"]
        self.sources = description["sources"]
        with self.seeded("restore"):
            self.teacher.rebuild(description["teacher"], _under("signatures/", tensors), self.student.decoder)
            self.grow()
        self.modules.to(self.device)
        weights, own = _under("weights/", tensors), self._weights()
        if differing := weights.keys() ^ own.keys():
            raise InputError(
                f"the saved weights do not fit the networks at {min(differing)}; register your own as before"
            )
        for name, tensor in own.items():
            layout = torch.channels_last if tensor.ndim == 4 and tensor.is_floating_point() else torch.contiguous_format
            tensor.data = weights[name].to(self.device, memory_format=layout)
        for name, tensor in _under("optimisers/", tensors).items():
            optimiser, _, key = name.partition("/")
            self.optimiser_states.setdefault(optimiser, {})[key] = tensor

    def save(self, run: str | os.PathLike[str]) -> None:
        """Writes a run folder atomically. A run that this learner does not descend from is never replaced."""
        with RunFolder(run).locked(create=True) as folder:
            if folder.origin() not in {None, *self.origins}:
                raise InputError(
                    f"{run} holds a run that this learner does not continue; load it, or save to a new folder"
                )
            self.origins.add(folder.write(*self.snapshot()))
