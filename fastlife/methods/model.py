"""Using what has been learnt. `images` is any source; results are float32 tensors on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastlife.data.images import Images, Label
from fastlife.data.sources import Source
from fastlife.errors import InputError
from fastlife.methods.state import State
from fastlife.nn import pad_to
from fastlife.parts import features, rules
from fastlife.parts.mixture import Mixture
from fastlife.parts.novelty import Novelty
from fastlife.precision import full_precision
from fastlife.training import distributed, draws

MIN_IMAGES = 4  # two halves of two


class Model(State):
    def require_learnt(self) -> None:
        if not self.tasks:
            raise InputError("nothing has been learnt yet; learn a task first")

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        self.require_learnt()
        with torch.no_grad(), distributed.alone(), full_precision():
            yield

    def each(self, images: Source, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the source, batch by batch."""
        with self.using():
            batches = (
                x for b in self.reader.batches(images, split="test") for x in features.tensors(b.pixels, self.device)
            )
            return torch.cat([function(x).cpu().contiguous() for x in batches])

    def preprocess(self, images: Source) -> Tensor:
        """The images as the networks see them."""
        return self.each(images, lambda x: x)

    def comparison(self, images: Images) -> rules.Check:
        if len(images) < MIN_IMAGES:
            raise InputError(f"{images.name} has {len(images)} images; give at least {MIN_IMAGES}")
        pixels = images.sample(self.config.check_images, self.config.seed).pixels
        return rules.Check(pixels, self.config, self.teacher, self.student, self.extractor, self.device, self.backend)

    def decide(self, images: Images, check: rules.Check) -> tuple[rules.Decision, int | None]:
        return rules.decide(check)

    def check(self, images: Source) -> rules.Decision:
        """The decision that `learn` would take, and its scores. Changes nothing."""
        with self.seeded(self.lessons):
            read = self.reader.read(images)
            return self.decide(read, self.comparison(read))[0]

    def encode(self, images: Source, sampled: bool = False) -> Tensor:
        """The latent mean, or with `sampled` a draw from the posterior."""
        with draws.seeded(self.device, draws.fresh_seed()) if sampled else contextlib.nullcontext():
            return self.each(images, lambda x: self.student.encode(x, self.backend, sampled))

    def decode(self, latent: Any) -> Tensor:
        z, width = torch.as_tensor(latent, dtype=torch.float32), self.student.latent_width
        with self.using():
            if z.ndim != 2 or z.shape[1] != width:
                raise InputError(f"the latents are {list(z.shape)}; give [n, {width}], as encode returns them")
            parts = z.split(2**18 // self.config.size**2)
            return torch.cat(
                [self.student.decode(part.to(self.device), self.backend).cpu() for part in parts]
            ).contiguous()

    def mixture(self, expert: int | None = None) -> Mixture:
        return Mixture(self.teacher, self._experts(expert), self.backend)

    def reconstructor(self, teacher: bool = False, expert: int | None = None) -> Callable[[Tensor], Tensor]:
        if teacher or expert is not None:
            mixture = self.mixture(expert)
            return lambda x: mixture(x)[0]
        return lambda x: self.student.decode(self.student.encode(x, self.backend), self.backend)

    def reconstruct(self, images: Source, teacher: bool = False, expert: int | None = None) -> Tensor:
        """By the student, or by a teacher of VAE experts: each image's best one, unless `expert` is given."""
        return self.each(images, self.reconstructor(teacher, expert))

    def predict(self, images: Source, teacher: bool = False, expert: int | None = None) -> list[Label]:
        """Each image's label as it was written, or its expert where no labels were learnt."""
        if not self.labels:
            return list(self.predict_expert(images, teacher))
        if teacher or expert is not None:
            mixture, label = self.mixture(expert), self.teacher.table().label
            indices = self.each(images, lambda x: label[mixture(x)[1]])
        else:
            indices = self.each(images, lambda x: self.student.logits(x, self.backend).argmax(1))
        return [self.labels[index] if index >= 0 else "" for index in indices.tolist()]

    def predict_expert(self, images: Source, teacher: bool = False) -> list[int]:
        """Task inference: the expert that each image belongs to."""
        if teacher:
            mixture, owner = self.mixture(), self.teacher.table().expert
            return self.each(images, lambda x: owner[mixture(x)[1]]).tolist()
        head, width, ids = self.student.expert_head, self.config.latent, self.teacher.ids
        holds = [[domain.expert == expert for expert in ids] for domain in self.teacher.domains]
        owners = torch.tensor(holds, dtype=torch.float32, device=self.device)  # [domains, experts]

        def likeliest(x: Tensor) -> Tensor:
            return (head(self.student.encode(x, self.backend)[:, :width]).softmax(1) @ owners).argmax(1)

        return [ids[position] for position in self.each(images, likeliest).tolist()]

    def novelty(self, domains: list[int] | None = None) -> Novelty:
        """Against these domains, or all that an expert still holds."""
        self.require_learnt()
        signatures = [self.teacher.domains[domain].signature for domain in domains or self.teacher.held]
        return Novelty([signature["appearance"] for signature in signatures]).to(self.device)

    def score(self, images: Source) -> Tensor:
        """Higher is less familiar. Images like the learnt ones score about 1."""
        return self.each(images, self.novelty())

    def _experts(self, expert: int | None) -> list[int]:
        self.require_learnt()
        if expert is not None and expert not in self.teacher.ids:
            raise InputError(f"there is no expert {expert}; the run has {', '.join(map(str, self.teacher.ids))}")
        return self.teacher.ids if expert is None else [expert]

    def label_index(self, label: Label) -> int:
        names = [str(known) for known in self.labels]
        if str(label) not in names:
            raise InputError(f"the label {label!r} has not been learnt; the run has {', '.join(names[:20]) or 'none'}")
        return names.index(str(label))

    def sampling_weights(self, expert: int | None = None, label: Label | None = None) -> Tensor:
        """[modes]. What is withheld from replay is drawn only where it is asked for, or nothing else is left."""
        experts = self._experts(expert)
        weights, everything = self.teacher.weights(experts), self.teacher.weights(experts, withheld=True)
        if label is None:
            return weights if weights.any() else everything
        index = self.label_index(label)
        own = everything * (self.teacher.table().label.cpu() == index)
        if not own.any():  # only a handful of images have had it
            for domain in {mode.domain for mode in self.teacher.modes if mode.rare and mode.label == index}:
                rows = self.teacher.substitutes(domain)
                own[rows] = everything[rows]
        return own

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
        if not 1 <= count <= 10**6:
            raise InputError(f"cannot sample {count} images; ask for 1 to 1,000,000")
        weights = self.sampling_weights(expert, label)
        probabilities = weights if teacher else self.student.prior.probabilities(weights, self.teacher.leaders())
        if not probabilities.any():
            raise InputError(f"expert {expert} has not learnt the label {label!r}; leave one of the two out")
        with self.using(), draws.seeded(self.device, draws.fresh_seed() if seed is None else seed):
            if not teacher:
                return self.decode(self.student.prior.sample(count, probabilities)[0])
            if (replay := self.teacher.replay(weights, self.backend)) is None:
                raise InputError(f"the experts of {self.config.method} generate nothing; sample the student")
            return torch.cat([replay(len(part)).images.cpu() for part in torch.arange(count).split(256)]).contiguous()

    def common_content(self, count: int = 64, seed: int = 0) -> Tensor:
        """CYCLE-CVAE's picture of what all classes share: the decoder with a zero condition."""
        if not self.student.sees_label:
            raise InputError("the common content needs a decoder that sees labels; use method cycle-cvae or lgaa")
        z = torch.randn(count, self.config.latent, generator=torch.Generator().manual_seed(seed))
        return self.decode(pad_to(z, (count, self.student.latent_width)))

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
        z, width = self.encode(image)[0], self.config.latent
        axes = torch.eye(width, len(z))
        effect = (self.decode(z + axes) - self.decode(z - axes)).flatten(1).norm(dim=1)
        path = z + axes[effect.argsort(descending=True)[:dimensions], None] * torch.linspace(-3, 3, steps)[:, None]
        return self.decode(path.flatten(0, 1)).unflatten(0, (-1, steps))

    def translate(self, images: Source, expert: int | None = None) -> Tensor:
        """The images' targets, by the paired task whose sources they resemble most, or by `expert`'s."""
        able = [e for e in self._experts(expert) if self.teacher[e].translator]
        if not able:
            raise InputError("no translation has been learnt; learn with method gmm and targets")
        if len(able) > 1:  # one choice for the whole source; among equals, the earliest task
            images, novelty = self.reader.read(images, split="test"), self.novelty(able)
            able = [able[int(self.each(images, lambda x: novelty.distances(x).T).mean(0).argmin())]]
        translator: Any = self.teacher[able[0]].translator
        return self.each(images, lambda x: translator(x, self.backend))
