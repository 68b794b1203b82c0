"""Learning a task: decide, grow, run the method's jobs, and record. A method supplies `jobs` and `replay`."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastlife.config import Config
from fastlife.data.images import Images, Label
from fastlife.data.sources import Source
from fastlife.errors import InputError
from fastlife.methods import planning
from fastlife.methods.lesson import Lesson
from fastlife.methods.model import Model
from fastlife.nn import start_at
from fastlife.ops import Moments
from fastlife.parts import memorisation, privacy, pruning, rules
from fastlife.parts.batches import Batch, Draw, Real
from fastlife.parts.features import Extractor
from fastlife.parts.patchworks import HANDFUL, SCRAMBLED, patchworks
from fastlife.parts.vae import reconstruction_error
from fastlife.training import distributed, draws
from fastlife.training.loop import Callback, Job, Journal, Stepper, train

PRIOR_IMAGES, FEWEST_A_LABEL = 2048, 8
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


class StreamPart(NamedTuple):
    """How a chunk of a stream is learnt."""

    share: float  # of its domain, which the chunk stands in for
    steps: int
    usual_steps: int  # if the user had not asked for a number


def require_same_images(images: Images) -> None:
    if distributed.world() > 1:
        content = images.fingerprint(ordered=True)
        distributed.require_same(content, f"hold different images as {images.name}; give every process the same")


class Learner(Model):
    streams = False  # whether the sources of one command form one stream
    draws_labelled_alone = False  # whether its decoder trains on batches of a task's labelled images only

    def __init__(self, config: Config, device: str, backend: str, own_features: Extractor | None) -> None:
        rules.require_rule(config.rule)
        super().__init__(config, device, backend, own_features)

    def jobs(self, lesson: Lesson) -> Iterator[tuple[str, Job]]:
        """The method's training. Each job is finished before the next is asked for."""
        raise NotImplementedError

    def replay(self, weights: Tensor) -> Draw | None:
        """Frozen memories of the modes, drawn by weight."""
        return self.teacher.replay(weights, self.backend)

    def recall(self, weights: Tensor) -> Draw | None:
        """Replay for classifiers. Rare labels have only their pool, on which a classifier keeps its own answers."""
        table = self.teacher.table()
        rare, pool = table.rare.cpu(), self.teacher.weights() * (table.label.cpu() == privacy.POOLED)
        if pool.any():
            weights = weights + pool * weights[rare].sum() / pool.sum()
        return self.replay(weights * ~rare)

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
            record, domain = self.admit(images, session)
            self.tasks.append(record)
            self.teach(self.lesson(images, domain, session), "decay", record, session)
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
        for name, moments in self.signature(images, check, known is not None).items():
            domain.signature[name] = domain.signature[name] + moments if name in domain.signature else moments
        record = {"name": images.name, **decision, "expert": domain.expert, "images": len(images), "steps": 0}
        record["seconds"] = {"check": time.perf_counter() - start}
        session.emit("decision", **record)
        return record, number

    def signature(self, images: Images, check: rules.Check, known: bool) -> dict[str, Moments]:
        """What the images add to their domain's. A handful add nothing, and start a new one by their patchworks."""
        rows = privacy.distinct_rows(images) if self.config.private else None
        if rows is None or len(rows) >= HANDFUL:
            return check.signature()
        if known:
            return {}
        pixels = patchworks(images.pixels, rows, privacy.FEWEST_ROWS, SCRAMBLED)
        found = replace(check, pixels=pixels).signature()
        count = min(len(images), HANDFUL)
        return {name: Moments(count, m.mean, m.covariance * (count - 1)) for name, m in found.items()}

    def lesson(self, images: Images, domain: int, session: Session, part: StreamPart | None = None) -> Lesson:
        c, teacher = self.config, self.teacher
        labels = planning.label_indices(self.labels, images.labels or [None] * len(images))
        pace = planning.familiar_pace(teacher, domain, labels) if c.schedule else 1.0
        if part and pace < 1:
            pace = min(1.0, part.share / planning.FULL_PACE)
        usual = part.usual_steps if part else c.steps_for(len(images), pace)
        steps = part.steps if part else session.steps or usual
        data = planning.prepared(self, images, labels, domain, min(steps, usual), self.draws_labelled_alone)
        if not teacher.domains[domain].images:
            rows = data.shown.for_generators
            colour = torch.from_numpy(data.shown.pixels[rows[:: 1 + len(rows) // 256].numpy()].mean((0, 1, 2))) / 255
            teacher[domain].start(colour)
            if not self.lessons:
                start_at(self.student.decoder, colour)
        self.grow()
        self.student.ignore(sorted(set(range(len(self.labels))) - {m.label for m in teacher.modes if not m.rare}))

        shares, old = planning.mode_shares(teacher, data), teacher.weights(rare=True)
        size = min(1.0, len(images) / planning.FULL_TASK)
        if part:  # the images take the place of some of their domain's weight
            new, old = shares * part.share * size, old * (1 - part.share * size * (shares > 0).double())
        else:
            new = planning.task_weights(teacher, domain, shares, len(images))
        withheld = {self.label_index(label) for label in session.withhold}
        for row, mode in enumerate(teacher.modes):
            if new[row]:
                mode.weight, mode.withheld = float(old[row] + new[row]), False
            if mode.label in withheld:
                mode.withheld, old[row] = True, 0
        teacher.domains[domain].images += len(images)

        lesson = Lesson(self, teacher.held[domain], data, new, old, self.replay, self.recall, steps, usual)
        lesson.floor, lesson.pace = c.min_new_share * min(size, pace), pace
        if self.lessons and c.schedule and size < 1:
            lesson.student_pace = min(1.0, steps / planning.SHORT_RUN)
        return lesson

    def teach(self, lesson: Lesson, schedule: str, record: Record, session: Session) -> None:
        states: dict[str, dict[str, Tensor]] = {}
        for name, job in self.jobs(lesson):
            self.train(name, job, lesson.steps, schedule, record, session)
            states |= {key: optimiser.state() for key, optimiser in job.optimisers.items()}
        # The student's optimisers always go on, and an expert's while it is the one being trained.
        self.optimiser_states = {key: state for key, state in self.optimiser_states.items() if "@" not in key} | states
        record["steps"] += lesson.steps if states else 0
        assert lesson.data is not None
        self.fit_prior([lesson.expert], record, lesson.data.for_generators)
        with self.using():
            if gap := memorisation.gap(self.reconstructor(), lesson.data.shown, self.device):
                record["memorisation"] = {**gap, "extra_steps": max(0, lesson.steps - lesson.usual_steps)}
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

    def covering(self, source: Callable[[Tensor], Draw | None], weights: Tensor, count: int) -> Iterator[Batch]:
        """`count` images drawn by weight from source(weights), and then more until every label has a few."""
        leaders, found = self.teacher.leaders(), torch.zeros(len(weights), dtype=torch.int64)
        while weights.any() and (draw := source(weights)):
            before = found
            for part in torch.arange(count).split(2**18 // self.config.size**2):
                batch = draw(len(part))
                found = (found + leaders[batch.modes.cpu()].bincount(minlength=len(found))).clamp(max=FEWEST_A_LABEL)
                yield batch
            if found.equal(before):  # a generator that is not told the label may never draw it
                return
            weights = weights * (found[leaders] < FEWEST_A_LABEL)

    def remembered(self, expert: int, real: Real | None) -> tuple[Tensor, Tensor, float] | Any:
        """The latents and modes of an expert's images, and the student's error on them. None without any."""

        def source(weights: Tensor) -> Draw | None:
            return self.replay(weights) or (real and real.among(weights > 0))

        latents, modes, errors = [], [], []
        with self.using():
            for batch in self.covering(source, self.teacher.weights([expert], withheld=True), PRIOR_IMAGES):
                latents.append(self.student.encode(batch.images, self.backend))
                errors.append(reconstruction_error(self.student.decode(latents[-1], self.backend), batch.images))
                modes.append(batch.modes)
        return (torch.cat(latents).cpu(), torch.cat(modes).cpu(), float(torch.cat(errors).mean())) if modes else None

    def refit(self, latents: Tensor, modes: Tensor) -> None:
        self.student.prior.fit(latents, self.teacher.leaders()[modes])

    def fit_prior(self, experts: list[int], record: Record, real: Real | None = None) -> None:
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
