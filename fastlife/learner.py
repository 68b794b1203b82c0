"""The public object. It holds the state, and delegates."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastlife import inference, learning, resuming, sampling, snapshots
from fastlife.config import Config
from fastlife.data import Reader
from fastlife.data.sources import Source, is_stream
from fastlife.data.tensors import tensors
from fastlife.devices import choose_device
from fastlife.errors import InputError, look_up
from fastlife.features.extractors import OWN_MODULE, Extractor
from fastlife.growth.check import Decision
from fastlife.methods import METHODS
from fastlife.nn import pad_to
from fastlife.runs import RunFolder
from fastlife.settings import configure, continued
from fastlife.state import Environment, State, evaluating
from fastlife.students import ConditionalAutoencoder
from fastlife.tasks import pruning, rebuilding
from fastlife.training import distributed, draws
from fastlife.training.logs import Callback
from fastlife.training.trainer import Log
from fastlife.types import Label, Record

Path = str | os.PathLike[str]


class Learner:
    """`images` is any source. Results are float32 tensors on the CPU."""

    def __init__(self, state: State) -> None:
        self.state = state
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
    def reader(self) -> Reader:
        return Reader(self.config.size, self.config.channels)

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
    ) -> Record:
        """Learns one task and returns its record. If it fails or is interrupted, the learner is as it was before.

        `labels` is one class an image, or True for the source's own. `targets` are the paired images of a
        translation. The labels in `withhold` are not replayed, now or later, until a task brings them again.
        Each callback gets every event as a dict.

        With `run`, it learns into that folder as the command does: it checkpoints, resumes, saves, and passes over
        images that the run has learnt.

        For cgkd, an iterable is read as it is learnt, and may be endless. `steps` are then the updates for each
        half of the short-term memory, and the chunks that were finished are kept whatever happens.
        """
        request = learning.Request(steps, withhold, list(callbacks))
        if METHODS[self.config.method].chunks and is_stream(images) and targets is None and run is None:
            return learning.learn_stream(
                self.state, self.reader.batches(images, labels), name or "stream", None, request
            )
        task = self.reader.read(images, labels, targets=targets, name=name)
        if run is None:
            return learning.learn_task(self.state, task, request)
        with contextlib.ExitStack() as stack:
            folder = RunFolder(run)
            with distributed.failing_together():
                if distributed.rank() == 0:
                    self._require_descent(stack.enter_context(folder.locked(create=True)))
            resuming.learn_into(folder, self.state, self.origins, [task], request)
        return next((record for record in reversed(self.tasks) if record["name"] == task.name), self.tasks[-1])

    def check(self, images: Source) -> Decision:
        """The decision that `learn` would take, and its scores. Changes nothing."""
        with self.state.seeded(self.state.revision):
            check = METHODS[self.config.method].check(self.state, self.reader.read(images))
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
        state, request = snapshots.copy_of(self.state), learning.Request(steps, callbacks=list(callbacks))
        with snapshots.changing(state):
            pruning.keep_only(state, kept)
            rebuilding.rebuild_student(state, steps, request.trainer(state, Log("rebuilding", request.callbacks)))
        return Learner(state)

    def _require_descent(self, folder: RunFolder) -> None:
        if folder.origin() not in {None, *self.origins}:
            raise InputError(
                f"{folder.path} holds a run that this learner does not continue; load it, or save to a new folder"
            )

    def save(self, run: Path) -> None:
        """Writes a run folder atomically. A run that this learner does not descend from is never replaced."""
        with RunFolder(run).locked(create=True) as folder:
            self._require_descent(folder)
            self.origins.add(folder.write(*snapshots.snapshot(self.state)))

    def export(self, out: Path, int8: bool = False) -> dict[str, Any]:
        """Writes the student's ONNX files into the folder `out`, and returns what it measured."""
        from fastlife.deploy.export import export

        return export(self.state, out, int8)

    def apply(self, function: inference.Function, images: Source) -> Tensor:
        """A function of a batch on the device, over the whole source."""
        self.state.require_learnt()
        with evaluating():
            parts = self.reader.batches(images, split="test")
            return torch.cat(
                [function(x).cpu().contiguous() for part in parts for x in tensors(part.pixels, self.device)]
            )

    def preprocess(self, images: Source) -> Tensor:
        """The images as the networks see them."""
        return self.apply(lambda x: x, images)

    def encode(self, images: Source, sampled: bool = False) -> Tensor:
        """The latent mean, or with `sampled` a draw from the posterior."""
        with draws.seeded(self.device, draws.fresh_seed()) if sampled else contextlib.nullcontext():
            return self.apply(lambda x: self.state.student.encode(x, sampled), images)

    def decode(self, latent: Any) -> Tensor:
        return sampling.decode(self.state, torch.as_tensor(latent, dtype=torch.float32))

    def reconstruct(self, images: Source, teacher: bool = False, expert: int | None = None) -> Tensor:
        """By the student, or by a teacher of VAE experts: each image's best one, unless `expert` is given."""
        return self.apply(inference.reconstructor(self.state, teacher, expert), images)

    def predict(self, images: Source, teacher: bool = False, expert: int | None = None) -> list[Label]:
        """Each image's label as it was written, or its expert where no labels were learnt."""
        if not self.labels:
            return list(self.predict_expert(images, teacher))
        indices = self.apply(inference.labeller(self.state, teacher, expert), images)
        return [self.labels[index] if index >= 0 else "" for index in indices.tolist()]

    def predict_expert(self, images: Source, teacher: bool = False) -> list[int]:
        """Task inference: the expert that each image belongs to."""
        return self.apply(inference.task_inference(self.state, teacher), images).tolist()

    def score(self, images: Source) -> Tensor:
        """Higher is less familiar. Images like the learnt ones score about 1."""
        return self.apply(inference.novelty(self.state), images)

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
        return sampling.sample(self.state, count, expert, label, teacher, seed)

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
        path = torch.lerp(start[:pairs, None], end[:pairs, None], torch.linspace(0, 1, steps)[:, None])
        return self.decode(path.flatten(0, 1)).unflatten(0, (pairs, steps))

    def traverse(self, image: Source, dimensions: int = 8, steps: int = 10) -> Tensor:
        """[dimensions, steps, C, H, W]: the first image with one latent at a time moved by -3 to 3.

        The dimensions are those that change the picture most.
        """
        z = self.encode(image)[0]
        axes = torch.eye(self.state.student.z_width, len(z))
        effect = (self.decode(z + axes) - self.decode(z - axes)).flatten(1).norm(dim=1)
        path = z + axes[effect.argsort(descending=True)[:dimensions], None] * torch.linspace(-3, 3, steps)[:, None]
        return self.decode(path.flatten(0, 1)).unflatten(0, (-1, steps))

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
        return self.apply(translators[ids[position]], images)


def learner_for(config: Config, environment: Environment) -> Learner:
    return Learner(State(config, environment, look_up(METHODS, "method", config.method).parts))


def create(
    method: str = "dts",
    *,
    device: str = "auto",
    backend: str = "auto",
    networks: Mapping[str, nn.Module] | None = None,
    **settings: Any,
) -> Learner:
    """A new learner. `settings` are those of docs/settings.md; `features` may also be your own module.

    `networks` gives your own modules by role: encoder, decoder, classifier, critic or generator.
    """
    features = None if isinstance(settings.get("features", ""), str) else settings["features"]
    if features is not None:
        settings["features"] = OWN_MODULE
    environment = Environment(choose_device(device), backend, features, {} if networks is None else networks)
    return learner_for(configure(method=method, **settings), environment)


def load(
    run: Path,
    *,
    device: str = "auto",
    backend: str = "auto",
    features: Extractor | None = None,
    networks: Mapping[str, nn.Module] | None = None,
    **settings: Any,
) -> Learner:
    """The learner in a run folder, as of its last finished task. `settings` may change the adjustable ones."""
    description, saved, origin = RunFolder(run).read()
    environment = Environment(choose_device(device), backend, features, {} if networks is None else networks)
    learner = learner_for(continued(description["config"], settings, run), environment)
    snapshots.restore(learner.state, description, saved)
    learner.origins.add(origin)
    return learner
