"""The public object. It holds the state, and delegates."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastlife import inference, learning, notebook, resuming, sampling, snapshots
from fastlife.changes import forgetting, renaming
from fastlife.config import Config
from fastlife.data import Reader
from fastlife.data.images import join
from fastlife.data.sources import Source, is_stream
from fastlife.data.tensors import tensors
from fastlife.errors import InputError
from fastlife.features.extractors import BACKBONE
from fastlife.growth.check import Decision
from fastlife.methods import METHODS
from fastlife.nn import pad_to
from fastlife.nn.network import Function
from fastlife.notebook import pictures
from fastlife.reading import Reading, shared
from fastlife.runs import RunFolder
from fastlife.state import State, evaluating, free_name
from fastlife.students import ConditionalAutoencoder
from fastlife.tasks import pruning, rebuilding
from fastlife.training import distributed, draws
from fastlife.training.logs import Callback
from fastlife.training.trainer import Log, Trainer
from fastlife.types import Label, Record

Path = str | os.PathLike[str]


class Learner:
    """`images` is any source. Results are float32 tensors on the CPU."""

    def __init__(self, state: State, skip_unreadable: bool = False) -> None:
        self.state, self.skip_unreadable = state, skip_unreadable
        self.origins: set[str] = set()  # the saved states that this one descends from

    @property
    def config(self) -> Config:
        return self.state.config

    @property
    def device(self) -> torch.device:
        return self.state.device

    @property
    def labels(self) -> list[Label]:
        return self.state.labels

    @property
    def tasks(self) -> list[Record]:
        return self.state.tasks

    @property
    def experts(self) -> list[int]:
        """Their ids."""
        return self.state.memories.ids

    @property
    def reading(self) -> Reading:
        return Reading(self.state, self.skip_unreadable)

    @property
    def reader(self) -> Reader:
        return self.reading.reader()

    @property
    def threshold(self) -> float:
        """The `score` above which an image is unknown."""
        return inference.threshold(self.state)

    def __repr__(self) -> str:
        c, experts = self.config, len(self.experts)
        known = (
            f"{len(self.tasks)} tasks, {sum(task['images'] for task in self.tasks):,} images, {len(self.labels)} labels"
        )
        drawing = f", {experts} experts at {c.size}x{c.size}x{c.channels}" if self.state.parts.generative else ""
        return f"<fastlife {c.method}: {known}{drawing}, backbone {c.backbone}, on {self.device}>"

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
        run: Path | None = None,
        minutes: float | None = None,
    ) -> Record:
        """Learns one task and returns its record. If it fails or is interrupted, the learner is as it was before.

        `labels` is one class an image, or True for the source's own. `targets` are the paired images of a
        translation. The labels in `withhold` are not replayed, now or later, until a task brings them again.
        `minutes` fits the training into about that time. Each callback gets every event as a dict.

        With `run`, it learns into that folder as the command does: it checkpoints, resumes, saves, and passes over
        images that the run has learnt.

        For cgkd, an iterable is read as it is learnt, and may be endless. `steps` are then the updates for each
        half of the short-term memory, and the chunks that were finished are kept whatever happens.
        """
        request = learning.Request(steps, withhold, [*callbacks, *notebook.progress()], minutes=minutes)
        reading = Reading(self.state, self.skip_unreadable, request.callbacks)
        if METHODS[self.config.method].chunks and is_stream(images) and targets is None and run is None:
            batches = reading.batches(reading.settle(images), labels)
            return learning.learn_stream(self.state, batches, free_name(name or "stream", self.tasks), None, request)
        if run is None:
            return learning.learn_task(self.state, shared(reading.task(images, labels, targets, name)), request)
        with contextlib.ExitStack() as stack:
            folder = RunFolder(run)
            with distributed.failing_together():
                if distributed.rank() == 0:
                    self._require_descent(stack.enter_context(folder.locked(create=True)))
                    if self.state.revision != folder.revision():  # it has changed since it was saved there
                        self.write(folder)
                task = reading.task(images, labels, targets, name, resuming.reading_checkpoint(folder))
            resuming.learn_into(folder, self.state, self.origins, [shared(task)], request)
        source = self.state.learnt_from(task) or {"task": None}
        return next((record for record in reversed(self.tasks) if record["name"] == source["task"]), self.tasks[-1])

    def check(self, images: Source) -> Decision:
        """The decision that `learn` would take, and its scores. Changes nothing."""
        reading, by_backbone = self.reading, self.config.parts["features"] == BACKBONE
        read = join(reading.batches(images)) if by_backbone else self.reader.read(images)
        with self.state.seeded(self.state.revision):
            check = METHODS[self.config.method].check(self.state, read)
            return check.decision(check.familiar())

    def rebuild(
        self, experts: Iterable[int] | None = None, steps: int | None = None, callbacks: Iterable[Callback] = ()
    ) -> "Learner":
        """A new learner with these memories, or all, and a student that has seen nothing but their replay."""
        ids = self.experts if experts is None else list(experts)
        kept = [memory.contents.id for id in ids for memory in inference.chosen_memories(self.state, id)]
        self.state.require_learnt()
        if not kept:
            raise InputError("a student needs at least one expert; name one, or leave experts out")
        learner = Learner(snapshots.copy_of(self.state))
        with learner.changing("rebuilding", steps, callbacks) as trainer:
            pruning.keep_only(learner.state, kept)
            rebuilding.rebuild_student(learner.state, steps, trainer)
        return learner

    @contextlib.contextmanager
    def changing(self, name: str, steps: int | None, callbacks: Iterable[Callback]) -> Iterator[Trainer]:
        """Around a change that is no task. If it fails or is interrupted, the learner is as it was before."""
        self.state.require_learnt()
        request = learning.Request(steps, callbacks=[*callbacks, *notebook.progress()])
        with snapshots.changing(self.state):
            yield request.trainer(self.state, Log(name, request.callbacks))

    def forget(
        self,
        task: str | Sequence[str] | None = None,
        label: Label | None = None,
        *,
        steps: int | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        """Removes the tasks of that name or those names, or else the label. `save` then erases it from the folder.

        `steps` are the updates of each network that has to be trained again.
        """
        if (task is None) == (label is None):
            raise InputError("give either a task or a label to forget")
        with self.changing("forgetting", steps, callbacks) as trainer:
            if label is not None:
                forgetting.forget_label(self.state, label, steps, trainer)
            elif task is not None:
                forgetting.forget_tasks(self.state, [task] if isinstance(task, str) else task, steps, trainer)

    def rename(self, old: Label, new: Label, *, steps: int | None = None, callbacks: Iterable[Callback] = ()) -> None:
        """If `new` is a known label, the two become one."""
        with self.changing("renaming", steps, callbacks) as trainer:
            renaming.rename(self.state, old, new, steps, trainer)

    def report(self, title: str = "fastlife") -> notebook.Page:
        """One self-contained HTML page, which a notebook shows."""
        from fastlife.report import render

        return notebook.Page(render(self.state, title))

    def _require_descent(self, folder: RunFolder) -> None:
        if folder.origin() not in {None, *self.origins}:
            raise InputError(
                f"{folder.path} holds a run that this learner does not continue; load it, or save to a new folder"
            )

    def save(self, run: Path) -> None:
        """Writes a run folder atomically. A run that this learner does not descend from is never replaced."""
        with RunFolder(run).locked(create=True) as folder:
            self.write(folder)

    def write(self, folder: RunFolder) -> None:
        """`save`, for a caller that holds the folder's lock."""
        self._require_descent(folder)
        self.origins.add(folder.write(*snapshots.snapshot(self.state)))

    def export(self, out: Path, int8: bool = False) -> dict[str, Any]:
        """Writes the student's ONNX files into the folder `out`, and returns what it measured."""
        from fastlife.deploy.export import export

        return export(self.state, out, int8)

    def apply(self, function: Function, images: Source) -> Tensor:
        """A function of a batch on the device, over the whole source."""
        self.state.require_learnt()
        with evaluating():
            parts = self.reader.batches(images, split="test")
            return torch.cat(
                [function(x).cpu().contiguous() for part in parts for x in tensors(part.pixels, self.device)]
            )

    def _output(self, name: str, images: Source) -> Tensor:
        outputs = inference.own_outputs(self.state)
        with evaluating():
            return torch.cat([outputs(batch)[name] for batch in self.reading.batches(images, split="test")])

    def embed(self, images: Source) -> Tensor:
        """[n, d] the backbone's features."""
        if not self.state.parts.generative:
            images = self.reading.settle(images)
        if self.state.backbone is None:
            raise InputError("this learner has no backbone; use encode for the student's latents, or learn with one")
        return torch.cat([torch.as_tensor(batch.features) for batch in self.reading.batches(images, split="test")])

    def probabilities(self, images: Source) -> Tensor:
        """[n, labels], in the order of `labels`."""
        self.state.require_learnt()
        if not self.labels:
            raise InputError("no labels have been learnt; learn with labels")
        return self._output("logits", images).softmax(1)

    def preprocess(self, images: Source) -> Tensor:
        """The images as the networks see them."""
        return pictures(self.apply(lambda x: x, images))

    def encode(self, images: Source, sampled: bool = False) -> Tensor:
        """The latent mean, or with `sampled` a draw from the posterior."""
        with draws.seeded(self.device, draws.fresh_seed()) if sampled else contextlib.nullcontext():
            return self.apply(lambda x: self.state.student.encode(x, sampled), images)

    def decode(self, latent: Any) -> Tensor:
        return pictures(sampling.decode(self.state, torch.as_tensor(latent, dtype=torch.float32)))

    def reconstruct(self, images: Source, teacher: bool = False, expert: int | None = None) -> Tensor:
        """By the student, or by a teacher of VAE experts: each image's best one, unless `expert` is given."""
        return pictures(self.apply(inference.reconstructor(self.state, teacher, expert), images))

    def predict(self, images: Source, teacher: bool = False, expert: int | None = None) -> list[Label]:
        """Each image's label as it was written, or its expert where no labels were learnt."""
        if not self.labels and self.state.parts.generative:
            return list(self.predict_expert(images, teacher))
        if teacher or expert is not None:
            indices = self.apply(inference.teachers_labeller(self.state, expert), images)
        else:
            indices = self.probabilities(images).argmax(1)
        return [self.labels[index] if index >= 0 else "" for index in indices.tolist()]

    def predict_expert(self, images: Source, teacher: bool = False) -> list[int]:
        """Task inference: the expert that each image belongs to."""
        return self.apply(inference.task_inference(self.state, teacher), images).tolist()

    def score(self, images: Source) -> Tensor:
        """Higher is less familiar. Images like the learnt ones score about 1."""
        return self._output("score", images)

    def sample(
        self,
        count: int = 64,
        expert: int | None = None,
        label: Label | None = None,
        teacher: bool = False,
        seed: int | None = None,
    ) -> Tensor:
        """New images from the student's fitted prior, or from the teacher's generators.

        Without a seed, the draw follows torch's random state.
        """
        return pictures(sampling.sample(self.state, count, expert, label, teacher, seed))

    def common_content(self, count: int = 64, seed: int = 0) -> Tensor:
        """CYCLE-CVAE's picture of what all classes share: the decoder with a zero condition."""
        student = self.state.student
        if not (isinstance(student, ConditionalAutoencoder) and student.labels):
            raise InputError("the common content needs a decoder that sees labels; use method cycle-cvae or lgaa")
        z = torch.randn(count, student.z_width, generator=torch.Generator().manual_seed(seed))
        return self.decode(pad_to(z, (count, student.latent_width)))

    def interpolate(self, first: Source, second: Source, steps: int = 10) -> Tensor:
        """[pairs, steps, C, H, W] from each image of `first` to its fellow in `second` (eq. 5.19)."""
        start, end = self.encode(first), self.encode(second)
        pairs = min(len(start), len(end))
        return pictures(sampling.interpolate(self.state, start[:pairs], end[:pairs], steps))

    def traverse(self, image: Source, dimensions: int = 8, steps: int = 10) -> Tensor:
        """[dimensions, steps, C, H, W]: the first image with one latent at a time moved by -3 to 3.

        The dimensions are those that change the picture most.
        """
        z = self.encode(image)[0]
        axes = torch.eye(self.state.student.z_width, len(z))
        effect = (self.decode(z + axes) - self.decode(z - axes)).flatten(1).norm(dim=1)
        path = z + axes[effect.argsort(descending=True)[:dimensions], None] * torch.linspace(-3, 3, steps)[:, None]
        return pictures(self.decode(path.flatten(0, 1)).unflatten(0, (-1, steps)))

    def translate(self, images: Source, expert: int | None = None) -> Tensor:
        """The images' targets, by the paired task whose sources they resemble most, or by `expert`'s."""
        memories = inference.chosen_memories(self.state, expert)
        translators = {
            memory.contents.id: memory.contents.translator for memory in memories if memory.contents.translator
        }
        if not translators:
            raise InputError("no translation has been learnt; learn with method gmm and targets")
        ids, position = list(translators), 0
        if len(ids) > 1:  # one choice for the whole source; among equals, the earliest task
            images, novelty = self.reader.read(images, split="test"), inference.novelty(self.state, ids)
            position = int(self.apply(lambda x: novelty.distances(x).T, images).mean(0).argmin())
        return pictures(self.apply(translators[ids[position]], images))
