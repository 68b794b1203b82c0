"""Learning a task: decide, grow, run the method's jobs, and record. A method supplies `jobs` and `replay`."""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastlife.config import Config
from fastlife.data.images import Images, Label
from fastlife.data.sources import Source
from fastlife.errors import InputError
from fastlife.methods.lesson import Lesson
from fastlife.methods.model import Model
from fastlife.parts import features, pruning, rules
from fastlife.parts.batches import Draw
from fastlife.parts.features import Extractor
from fastlife.parts.teacher import UNLABELLED
from fastlife.parts.vae import reconstruction_error
from fastlife.training import distributed, draws
from fastlife.training.loop import Callback, Job, Journal, Stepper, train

PRIOR_IMAGES = 2048
Record = dict[str, Any]


@dataclass
class Session:
    """What one call of `learn` was asked for."""

    steps: int | None = None
    withhold: Sequence[Label] = ()
    callbacks: Iterable[Callback] = ()
    journal: Journal = field(default_factory=Journal)
    report_every: int = 25

    def __post_init__(self) -> None:
        if self.steps is not None and not (isinstance(self.steps, int) and 1 <= self.steps <= 10**7):
            raise InputError(f"steps must be a whole number from 1 to 10,000,000, not {self.steps!r}")

    def emit(self, event: str, **details: Any) -> None:
        with draws.paused():
            for callback in self.callbacks:
                callback({"event": event, **details})


def require_same_images(images: Images) -> None:
    if distributed.world() > 1:
        content = images.fingerprint(ordered=True)
        distributed.require_same(content, f"hold different images as {images.name}; give every process the same")


class Learner(Model):
    streams = False  # whether the sources of one command form one stream

    def __init__(self, config: Config, device: str, backend: str, own_features: Extractor | None) -> None:
        rules.require_rule(config.rule)
        super().__init__(config, device, backend, own_features)

    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        """The method's training. Each job is finished before the next is asked for."""
        raise NotImplementedError

    def replay(self, weights: Tensor) -> Draw | None:
        """Frozen memories of the modes, drawn by weight."""
        return self.teacher.replay(weights, self.backend)

    def learn(
        self,
        images: Source,
        labels: Any = None,
        steps: int | None = None,
        *,
        targets: Source = None,
        name: str | None = None,
        withhold: Sequence[Label] = (),
        callbacks: Iterable[Callback] = (),
    ) -> Record:
        """Learns one task and returns its record. If it fails or is interrupted, the learner is as it was before.

        `labels` is one class an image, or True for the source's own. `targets` are the paired images of a
        translation. The labels in `withhold` are not replayed, now or later, until a task brings them again.
        Each callback gets every event as a dict.
        """
        return self.take(images, labels, targets, name, Session(steps, withhold, list(callbacks)))

    def take(self, source: Source, labels: Any, targets: Source, name: str | None, session: Session) -> Record:
        return self.run(self.reader.read(source, labels, targets=targets, name=name), session)

    def export(self, out: str | os.PathLike[str], int8: bool = False) -> dict[str, Any]:
        """Writes the student's ONNX files into the folder `out`, and returns what it measured."""
        from fastlife.deploy import export

        return export(self, out, int8)

    def require_suitable(self, images: Images) -> None:
        if images.targets is not None:
            raise InputError(f"{self.config.method} does not translate; use method gmm, or leave the targets out")

    def run(self, images: Images, session: Session) -> Record:
        self.require_suitable(images)
        with self.undoing():
            steps = session.steps or self.config.steps_for(len(images))
            record, domain = self.admit(images, session)
            self.tasks.append(record)
            self.teach(self.lesson(images, domain, session), steps, "decay", record, session)
            self.conclude(record)
            self.note_learnt(images, len(images))
        session.emit("task", **record)
        return record

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """One seeded lesson, taken back if it does not finish."""
        before = self.snapshot()
        try:
            with self.seeded(self.lessons), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                yield
            self.lessons += 1
        except BaseException:
            self.restore(*before)
            raise

    def admit(self, images: Images, session: Session) -> tuple[Record, int]:
        """Finds the images a domain, new or known, and adds them to its signature."""
        require_same_images(images)
        if self.config.rule in rules.ON_FEATURES:
            self.pin_features()
        start, check = time.perf_counter(), self.comparison(images)
        decision, known = self.decide(images, check)
        number = self.teacher.expand() if known is None else known
        domain = self.teacher.domains[number]
        if known is None:
            self.teacher[number].start(torch.from_numpy(check.pixels[:256].mean((0, 1, 2))) / 255)
        for name, moments in check.signature().items():
            domain.signature[name] = domain.signature[name] + moments if name in domain.signature else moments
        record = {"name": images.name, **decision, "expert": domain.expert, "images": len(images), "steps": 0}
        record["seconds"] = {"check": time.perf_counter() - start}
        session.emit("decision", **record)
        return record, number

    def lesson(self, images: Images, domain: int, session: Session, steady: float | None = None) -> Lesson:
        """A task adds a weight of 1. In a stream, the images stand in for the share `steady` of their domain."""
        index = {str(label): i for i, label in enumerate(self.labels)}
        distinct = dict.fromkeys([None] if images.labels is None else images.labels)
        for label in sorted(distinct.keys() - {None}, key=lambda v: (type(v) is str, v)):
            if label is not None and index.setdefault(str(label), len(index)) == len(self.labels):
                self.labels.append(label)
        numbers = {label: UNLABELLED if label is None else index[str(label)] for label in distinct}
        labels, looks = torch.tensor([numbers[label] for label in images.labels or [None] * len(images)]), None
        if self.config.expert == "gan" and self.config.conditional:  # other kinds could not tell an image's cluster
            looks = features.rows(features.appearance, images.pixels, self.device)
        modes = self.teacher.assign(domain, labels, looks)
        self.grow()
        old = self.teacher.weights()
        new = torch.bincount(modes, minlength=len(old)).double() / len(modes) * (steady or 1)
        old = old if steady is None else old * (1 - steady * (new > 0).double())
        withheld = {self.label_index(label) for label in session.withhold}
        for row, mode in enumerate(self.teacher.modes):
            if new[row]:
                mode.weight, mode.withheld = float(old[row] + new[row]), False
            if mode.label in withheld:
                mode.withheld, old[row] = True, 0
        expert = self.teacher.domains[domain].expert
        assert expert is not None
        self.teacher.domains[domain].images += len(images)
        return Lesson(self, expert, images, modes, new, old, self.replay)

    def teach(self, lesson: Lesson, steps: int, schedule: str, record: Record, session: Session) -> None:
        states: dict[str, dict[str, Tensor]] = {}
        for name, job in self.jobs(lesson):
            self.train(name, job, steps, schedule, record, session)
            states |= {key: optimiser.state() for key, optimiser in job.optimisers.items()}
        # The student's optimisers always go on, and an expert's while it is the one being trained.
        self.optimiser_states = {key: state for key, state in self.optimiser_states.items() if "@" not in key} | states
        record["steps"] += steps
        self.fit_prior([lesson.expert], record, lesson.real)
        while len(self.teacher.ids) > self.config.max_experts and self.teacher[lesson.expert].sampler():
            frozen = [e for e in self.teacher.ids if e != lesson.expert and not self.teacher[e].translator]
            if len(frozen) < 2:
                break
            self.prune(frozen, record, session)

    def train(self, name: str, job: Job, steps: int, schedule: str, record: Record, session: Session) -> None:
        start, c = time.perf_counter(), self.config
        key, steps = (c.seed, self.lessons, name), math.ceil(steps * job.effort)
        stepper = Stepper(job, steps, schedule if c.schedule else "constant", key, c.bfloat16)
        with contextlib.closing(stepper):
            for step, losses in train(stepper, session.journal, session.report_every):
                session.emit("step", name=record["name"], job=name, step=step, steps=steps, losses=losses)
        record["seconds"][name] = record["seconds"].get(name, 0) + time.perf_counter() - start
        draws.reseed(self.device, key)  # so that what follows is the same after a resumed job

    def merge(self, leaving: int, heir: int, record: Record, session: Session) -> None:
        """Trains the heir on the replay of both."""
        raise NotImplementedError

    def prune(self, frozen: list[int], record: Record, session: Session) -> None:
        heir = None
        if self.config.pruning == "merge":
            leaving, heir = distributed.agreed(pruning.pair_to_merge(self.teacher, frozen))
            self.merge(leaving, heir, record, session)
        else:
            leaving = distributed.agreed(pruning.expert_to_remove(frozen, lambda e: self.remembered(e, None)[0]))
            self.teacher.remove(leaving, None)
            self.student.retire(leaving)
        record.setdefault("pruned", []).append({"expert": leaving, "into": heir})

    def remembered(self, expert: int, real: Draw | None) -> tuple[Tensor, Tensor, float] | Any:
        """The latents and modes of an expert's images, and the student's error on them. None without any."""
        if (draw := self.replay(self.teacher.weights([expert], withheld=True)) or real) is None:
            return None
        latents, modes, errors = [], [], []
        with self.using():
            for part in torch.arange(PRIOR_IMAGES).split(2**18 // self.config.size**2):
                batch = draw(len(part))
                latents.append(self.student.encode(batch.images, self.backend))
                errors.append(reconstruction_error(self.student.decode(latents[-1], self.backend), batch.images))
                modes.append(batch.modes)
        return torch.cat(latents).cpu(), torch.cat(modes).cpu(), float(torch.cat(errors).mean())

    def refit(self, latents: Tensor, modes: Tensor) -> None:
        self.student.prior.fit(latents, self.teacher.leaders()[modes])

    def fit_prior(self, experts: list[int], record: Record, real: Draw | None = None) -> None:
        """On replayed images wherever there are any, so that it holds nothing of single real ones."""
        start = time.perf_counter()
        for expert in experts:
            if (found := self.remembered(expert, real)) is not None:
                self.refit(*found[:2])
                record.setdefault("replay_mse", {})[str(expert)] = found[2]
        record["seconds"]["prior"] = record["seconds"].get("prior", 0) + time.perf_counter() - start

    def conclude(self, record: Record) -> None:
        """The student has moved, so the other experts' priors are fitted again."""
        self.fit_prior([expert for expert in self.teacher.ids if expert != record["expert"]], record)
