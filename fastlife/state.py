"""All that a learner knows: its memories, its student, its labels and its tasks' records."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from fastlife.config import Config
from fastlife.data.images import Images
from fastlife.data.labels import reconciled
from fastlife.errors import InputError, look_up
from fastlife.features.extractors import BACKBONE, Extractor, Extractors, pinned
from fastlife.growth.check import Check, RuleSettings
from fastlife.growth.rules import RULES
from fastlife.memories import EXPERTS, Memories, Memory, Replay
from fastlife.memories.contents import Contents
from fastlife.memories.experts import ExpertSettings
from fastlife.memories.gaussian import GaussianMemory
from fastlife.memories.replay import table_of
from fastlife.nn import Networks, backbones
from fastlife.ops import backends
from fastlife.precision import full_precision
from fastlife.recognition.head import Head
from fastlife.replay.table import Cluster, Table, label_indices
from fastlife.students import STUDENTS, Student
from fastlife.students.classification import ClassifierSettings
from fastlife.training import distributed, draws
from fastlife.training.adam import Trainable
from fastlife.types import Label, Record

MIN_IMAGES = 4  # two halves of two


@dataclass(frozen=True)
class Environment:
    """What the caller supplies each time that a run is opened."""

    device: torch.device
    backend: str = "auto"
    features: Extractor | None = None
    networks: Mapping[str, nn.Module] = field(default_factory=dict)
    backbone: nn.Module | None = None


@dataclass(frozen=True)
class MethodParts:
    """What a method has in its state, where the settings do not say."""

    memory: type[Memory] | None = None  # in place of the setting `expert`
    module: Callable[[Config, Networks], Trainable] | None = None  # networks that belong to no memory or student
    generative: bool = True  # whether it has a student that draws, and memories that replay images


class State:
    def __init__(self, config: Config, environment: Environment, parts: MethodParts) -> None:
        self.config, self.environment, self.parts, self.device = config, environment, parts, environment.device
        backends.choose(environment.backend, torch.empty(0, device=self.device))
        self.rule = look_up(RULES, "rule", config.rule)()
        self.extractors = Extractors(self.device, environment.features)
        self.networks = Networks(
            config.network, config.size, config.channels, self.device, environment.backend, environment.networks
        )
        with self.seeded("probe"):
            self.networks.try_given(config.of(ExpertSettings).expert_latent)
        self.backbone: backbones.Backbone | None = None
        self.reset()

    def reset(self) -> None:
        self.revision = 0  # counts the changes, such as a task or a chunk learnt; it keys the random numbers
        self.erasures = 0  # counts those after which nothing of an earlier state may be kept
        self.clear()

    def clear(self) -> None:
        """Leaves nothing that was learnt."""
        self.memory_kind = self.parts.memory or look_up(EXPERTS, "expert", self.config.expert)
        self.labels: list[Label] = []
        self.tasks: list[Record] = []
        self.sources: dict[str, Record] = {}  # by fingerprint: its task, and how many of its images have been learnt
        self.memories = Memories(self._empty_memory)
        self.gaussians = GaussianMemory()
        self._head: tuple[GaussianMemory, list[Label], Head] | None = None
        with self.seeded("start"):
            self._student = self.new_student() if self.parts.generative else None
            self.method_module = self.new_method_module()

    @property
    def student(self) -> Student:
        if self._student is None:
            raise InputError(f"{self.config.method} only recognises images; use method dts for experts or a decoder")
        return self._student

    @student.setter
    def student(self, student: Student) -> None:
        self._student = student

    def new_method_module(self) -> Trainable | None:
        return self.parts.module(self.config, self.networks) if self.parts.module else None

    def use_backbone(self, name: str, download: bool = True) -> None:
        """The run keeps the choice. Without `download`, the weights are about to be loaded from the run."""
        if name == "none":
            self.config = self.config.changed(backbone=name)
            return
        with self.seeded("backbone"):
            if name != backbones.OWN_MODULE:
                name = backbones.pinned(name)
                self.backbone = backbones.from_timm(name, download)
            elif self.environment.backbone is None:
                raise InputError("this run has your own backbone; open it with fastlife.load(run, backbone=module)")
            else:
                self.backbone = backbones.from_module(self.environment.backbone, self.config.backbone_side)
        self.extractors.loaded[BACKBONE] = self.backbone.to(self.device).embed
        self.config = self.config.changed(backbone=name)

    def head(self) -> Head:
        """On the CPU. It is worked out again whenever the memory has changed."""
        if self._head is None or self._head[0] is not self.gaussians or self._head[1] != self.labels:
            self._head = self.gaussians, list(self.labels), Head(self.gaussians, self.labels)
        return self._head[2]

    def _on_device(self, part: object) -> None:
        assert isinstance(part, nn.Module)
        part.to(self.device)

    def new_student(self) -> Student:
        student = look_up(STUDENTS, "student", self.config.student)(self.config, self.networks)
        self._on_device(student)
        return student

    def _empty_memory(self, id: int, first: Memory | None) -> Memory:
        contents = Contents(id, self.student.z_width, self.environment.backend)
        memory = self.memory_kind(contents, self.config, self.networks, first)
        self._on_device(memory)
        return memory

    @property
    def modules(self) -> nn.ModuleDict:
        """All that has weights, but for the backbone, which never changes."""
        named = {
            "student": self._student,
            "memories": self.memories.modules,
            "method": self.method_module,
            "networks": self.networks,
        }
        return nn.ModuleDict({name: part for name, part in named.items() if isinstance(part, nn.Module)})

    def seeded(self, *key: object) -> contextlib.AbstractContextManager[None]:
        return draws.seeded(self.device, self.config.seed, *key)

    def table(self) -> Table:
        return table_of(list(self.memories), self.labels, self.device)

    def replay(self) -> Replay:
        """Of the memories and clusters that there are now."""
        return Replay(list(self.memories), self.student, self.table(), self.config.private)

    def check(self, images: Images) -> Check:
        if len(images) < MIN_IMAGES:
            raise InputError(f"{images.name} has {len(images)} images; give at least {MIN_IMAGES}")
        settings: RuleSettings = self.config.of(self.rule.Settings)
        some = images.sample(settings.check_images, self.config.seed)
        return Check(
            some.pixels,
            self.config.rule,
            self.rule,
            settings,
            self.memories,
            self.replay(),
            self.extractors,
            some.features,
        )

    def pin_features(self) -> None:
        """Signatures are only comparable under one network, so the run names its weights."""
        if not self.rule.reads_features:
            return
        name = self.config.of(RuleSettings).features
        self.config = self.config.changed(features=pinned(name))
        for domain in self.memories.domains.values():
            if name in domain.signature:
                domain.signature[pinned(name)] = domain.signature.pop(name)

    def grow(self) -> None:
        """Gives every head a place for each expert and label."""
        classifies = self.backbone is None or self.student.reads_labels
        self.student.grow(self.memories.issued, len(self.labels) if classifies else 0)
        if self.labels and self.config.of(ExpertSettings).solvers:
            settings = self.config.of(ClassifierSettings)
            for contents in (memory.contents for memory in self.memories):
                contents.solver = settings.grown(contents.solver, len(self.labels), self.networks.classifier)

    def labels_held(self, clusters: Iterable[Cluster]) -> list[Label]:
        """Those that one of these clusters or the memory of moments has."""
        named = {cluster.label for cluster in clusters}
        named |= {label for moments in self.gaussians.sums.values() for label in moments.labels}
        return [label for label in self.labels if str(label) in named]

    def set_labels(self, labels: list[Label]) -> None:
        """The memories' solvers follow by name. The student has to be rebuilt."""
        index = label_indices(self.labels)
        for contents in (memory.contents for memory in self.memories):
            if contents.solver and labels:
                contents.solver.take_outputs([index.get(str(label), -1) for label in labels])
            elif not labels:
                contents.solver = None
            contents.optimiser_states.pop("solver", None)
        self.labels = labels

    def note_learnt(self, images: Images, count: int) -> None:
        """Records that the first `count` of these images have been learnt."""
        keys = [images.fingerprint(ordered=True)]
        if count == len(images):
            keys = [images.fingerprint(), images.fingerprint(bare=True)]
        self.sources |= {key: {"task": self.tasks[-1]["name"], "images": count} for key in keys}

    def learnt_from(self, images: Images) -> Record | None:
        return self.sources.get(images.fingerprint()) or self.sources.get(images.fingerprint(ordered=True))

    def label_index(self, label: Label) -> int:
        """It may be spelt in any way that `learn` would take for the same label."""
        names, (spelt,) = [str(known) for known in self.labels], reconciled(self.labels, [label])
        if str(spelt) not in names:
            raise InputError(f"the label {label!r} has not been learnt; the run has {', '.join(names[:20]) or 'none'}")
        return names.index(str(spelt))

    def require_learnt(self) -> None:
        if not self.tasks:
            raise InputError("nothing has been learnt yet; learn a task first")


def free_name(name: str, tasks: Iterable[Record]) -> str:
    """A task is forgotten by its name, so it gets one that no other has."""
    taken = {task["name"] for task in tasks}
    candidates = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Around any use of the networks that is not a training step."""
    with torch.no_grad(), distributed.alone(), full_precision():
        yield
