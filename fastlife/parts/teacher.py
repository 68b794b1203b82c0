"""The teacher: its experts, the domains that they hold, and how much of each to replay."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastlife.config import Config, unknown
from fastlife.nn import classifier_for, grow, pad_to
from fastlife.ops import ExpertBank, Moments
from fastlife.parts.batches import Batch, Replay
from fastlife.parts.clusters import kmeans, nearest
from fastlife.parts.echo import Echo
from fastlife.parts.experts import CODE, KINDS, Expert, code, generator_input
from fastlife.parts.features import APPEARANCE
from fastlife.parts.privacy import POOLED
from fastlife.parts.translator import Translator


@dataclass
class Domain:
    """One kind of image. An expert starts with one, and gains others when experts are merged."""

    expert: int | None  # None once its expert has been removed
    signature: dict[str, Moments]  # of the real images, by extractor
    images: int = 0
    steps: int = 0  # counted in a stream only


@dataclass
class Mode:
    """What a generator can be asked for: one cluster of one label in one domain.

    A rare mode only records a label that a handful of images had. No generator has learnt it.
    """

    domain: int
    label: int  # an index, UNLABELLED or POOLED
    weight: float = 0.0  # in tasks
    images: int = 0  # that have had its label
    withheld: bool = False  # from replay, until a task brings its label again
    rare: bool = False


class Table(NamedTuple):
    """The modes on the device, a row each."""

    expert: Tensor
    label: Tensor
    code: Tensor
    rare: Tensor


class Teacher(nn.Module):
    codes: Tensor  # [modes, CODE]
    centres: Tensor  # [modes, APPEARANCE]
    latents: Tensor  # [modes, latent] their means, as each expert's echo encodes them

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.expert not in KINDS:
            raise unknown("expert", config.expert, KINDS)
        self.config = config
        self.experts = nn.ModuleDict()  # by id; an id is never used twice
        self.domains: list[Domain] = []  # domain i was expert i's first
        self.modes: list[Mode] = []
        self.register_buffer("codes", torch.empty(0, CODE))
        self.register_buffer("centres", torch.empty(0, APPEARANCE))
        self.register_buffer("latents", torch.empty(0, config.latent))

    @property
    def ids(self) -> list[int]:
        return [int(name) for name in self.experts]

    @property
    def held(self) -> dict[int, int]:
        """The expert of each domain that still has one."""
        return {number: domain.expert for number, domain in enumerate(self.domains) if domain.expert is not None}

    def __getitem__(self, expert: int) -> Expert:
        found = self.experts[str(expert)]
        assert isinstance(found, Expert)
        return found

    def _build(self, expert: int) -> None:
        first = self[self.ids[0]] if self.experts else None
        self.experts[str(expert)] = KINDS[self.config.expert](self.config, first).to(self.codes.device)

    def expand(self) -> int:
        """Adds an expert and its domain, which share the returned number."""
        self._build(len(self.domains))
        self.domains.append(Domain(len(self.domains), {}))
        return len(self.domains) - 1

    def owner(self, mode: Mode) -> int | None:
        return self.domains[mode.domain].expert

    def modes_of(self, expert: int) -> list[int]:
        return [row for row, mode in enumerate(self.modes) if self.owner(mode) == expert and not mode.rare]

    def modes_by_label(self, domain: int, rare: bool = False) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for row, mode in enumerate(self.modes):
            if (mode.domain, mode.rare) == (domain, rare):
                found.setdefault(mode.label, []).append(row)
        return found

    def _add(self, modes: list[Mode], codes: Tensor, centres: Tensor) -> list[int]:
        self.modes += modes
        self.codes = torch.cat([self.codes, codes.to(self.codes)])
        self.centres = torch.cat([self.centres, centres.to(self.centres)])
        self.latents = pad_to(self.latents, (len(self.modes), self.config.latent))
        return list(range(len(self.modes) - len(modes), len(self.modes)))

    def assign_rare(self, domain: int, labels: Tensor) -> Tensor:
        """[n] the rare mode of each label."""
        rows = {label: own[0] for label, own in self.modes_by_label(domain, rare=True).items()}
        new = [label for label in labels.unique().tolist() if label not in rows]
        modes = [Mode(domain, label, rare=True) for label in new]
        added = self._add(modes, torch.zeros(len(new), CODE), torch.zeros(len(new), APPEARANCE))
        rows |= zip(new, added, strict=True)
        return torch.tensor([rows[label] for label in labels.tolist()], dtype=torch.int64)

    def substitutes(self, domain: int) -> list[int]:
        """The modes that are drawn for a domain's rare labels: those of their pool, or else all."""
        modes = self.modes_by_label(domain)
        return modes.get(POOLED) or [row for rows in modes.values() for row in rows]

    def assign(self, domain: int, labels: Tensor, looks: Tensor | None) -> Tensor:
        """[n] each image's mode, from its label and, for clusters, its appearance. New labels get new modes."""
        expert, present = self.domains[domain].expert, labels.unique().tolist()
        assert expert is not None
        modes = torch.empty_like(labels)
        clustered = looks is not None
        looks = torch.zeros(1, APPEARANCE).expand(len(labels), -1) if looks is None else looks
        existing = self.modes_by_label(domain)
        for label in present:
            rows, own = labels == label, existing.get(label)
            if not own:
                centres = kmeans(looks[rows], self.config.clusters // len(present)) if clustered else looks[:1]
                taken = len(self.modes_of(expert))
                codes = torch.stack([code((taken + i) * self.config.conditional) for i in range(len(centres))])
                own = self._add([Mode(domain, label) for _ in centres], codes, centres)
            modes[rows] = torch.tensor(own)[nearest(looks[rows], self.centres[own].cpu())]
        return modes

    def label_counts(self, labels: int) -> Tensor:
        """[labels] how many images each has had."""
        counts = [0] * labels
        for mode in self.modes:
            if mode.label >= 0:
                counts[mode.label] += mode.images
        return torch.tensor(counts)

    def leaders(self) -> Tensor:
        """[modes] the first mode with the same domain and label."""
        first: dict[tuple[int, int, bool], int] = {}
        return torch.tensor([first.setdefault((m.domain, m.label, m.rare), row) for row, m in enumerate(self.modes)])

    def remove(self, expert: int, heir: int | None) -> None:
        """The heir takes over its domains, and has yet to learn them."""
        if heir is not None and self.config.conditional:
            taken, self.codes = len(self.modes_of(heir)), self.codes.clone()
            for offset, row in enumerate(self.modes_of(expert)):
                self.codes[row] = code(taken + offset)
        for domain in self.domains:
            domain.expert = heir if domain.expert == expert else domain.expert
        del self.experts[str(expert)]

    def weights(self, experts: list[int] | None = None, withheld: bool = False, rare: bool = False) -> Tensor:
        """[modes] on the CPU: zero outside `experts`, and for withheld and rare modes unless they are asked for."""
        experts = self.ids if experts is None else experts
        wanted = [
            self.owner(mode) in experts and (withheld or not mode.withheld) and (rare or not mode.rare)
            for mode in self.modes
        ]
        return torch.tensor([mode.weight for mode in self.modes], dtype=torch.float64) * torch.tensor(wanted)

    def table(self) -> Table:
        columns = [self.owner(mode) or 0 for mode in self.modes], [mode.label for mode in self.modes]
        expert, label = (torch.tensor(column, device=self.codes.device) for column in columns)
        return Table(expert, label, self.codes, torch.tensor([mode.rare for mode in self.modes], device=label.device))

    def _replay(
        self,
        weights: Tensor,
        backend: str,
        network: Callable[[Expert], nn.Module | None],
        width: int,
        inputs: Callable[[Tensor, Tensor], Tensor],
    ) -> tuple[Replay | None, list[int]]:
        """Of the experts that hold any weight. inputs(noise [n, width], modes) is what their networks read."""
        owners = [
            self.owner(mode) if weight > 0 else None for mode, weight in zip(self.modes, weights.tolist(), strict=True)
        ]
        ids = sorted({owner for owner in owners if owner is not None})
        networks = [found for expert in ids if (found := network(self[expert])) is not None]
        if not networks:
            return None, ids
        positions = torch.tensor(
            [0 if owner is None else ids.index(owner) for owner in owners], device=self.codes.device
        )
        return Replay(ExpertBank(networks, backend), positions, weights, width, inputs), ids

    def replay(self, weights: Tensor, backend: str) -> Replay | None:
        """From frozen copies of the generators. None where there is nothing to replay."""
        codes, width = self.codes, self.config.expert_latent
        replay, ids = self._replay(
            weights, backend, lambda e: e.sampler(), width, lambda z, m: generator_input(z, codes[m])
        )
        if replay and not self.config.conditional and all(self[expert].solver for expert in ids):
            solvers, positions = Solvers(self, ids, backend), replay.positions

            def relabel(batch: Batch) -> Batch:  # such a generator ignores the label, so its solver names it
                named = solvers.modes(batch.images, positions[batch.modes])
                return Batch(batch.images, torch.where(named < 0, batch.modes, named))

            replay.relabel = relabel
        return replay

    def echoes(self, weights: Tensor, backend: str) -> Replay | None:
        means = self.latents.clone()
        return self._replay(
            weights, backend, lambda e: e.echo, self.config.latent, lambda z, m: torch.cat([z, means[m]], 1)
        )[0]

    def grow_solvers(self, labels: int) -> None:
        for expert in map(self.__getitem__, self.ids):
            if expert.solver is None:
                expert.solver = classifier_for(self.config, labels).to(self.codes.device)
            grow(expert.solver[-1], outputs=labels)

    def describe(self) -> dict[str, Any]:
        return {
            "experts": self.ids,
            "echoes": [expert for expert in self.ids if self[expert].echo],
            "translators": [expert for expert in self.ids if self[expert].translator],
            "domains": [
                vars(d) | {"signature": {name: moments.count for name, moments in d.signature.items()}}
                for d in self.domains
            ],
            "modes": [dataclasses.asdict(mode) for mode in self.modes],
        }

    def signatures(self) -> dict[str, Tensor]:
        return {
            f"{i}.{name}.{part}": getattr(moments, part)
            for i, domain in enumerate(self.domains)
            for name, moments in domain.signature.items()
            for part in ("mean", "scatter")
        }

    def rebuild(self, description: Mapping[str, Any], signatures: Mapping[str, Tensor], decoder: nn.Sequential) -> None:
        """The described structure, with new weights."""
        for expert in description["experts"]:
            self._build(expert)
        for expert in description["echoes"]:
            self[expert].echo = Echo(decoder, self.config.latent)
        for expert in description["translators"]:
            self[expert].translator = Translator(self.config)
        self.modes = [Mode(**mode) for mode in description["modes"]]
        for i, domain in enumerate(description["domains"]):
            signature = {
                name: Moments(count, signatures[f"{i}.{name}.mean"], signatures[f"{i}.{name}.scatter"])
                for name, count in domain["signature"].items()
            }
            self.domains.append(Domain(**domain | {"signature": signature}))


class Solvers:
    """The classifiers of some experts (eq. 5.14) in one pass. Each chooses among the labels that it has learnt."""

    def __init__(self, teacher: Teacher, ids: list[int], backend: str) -> None:
        solvers: list[Any] = [teacher[expert].solver for expert in ids]
        self.bank = ExpertBank(solvers, backend)
        rows = torch.full((len(ids), solvers[0][-1].out_features), -1)
        for row, mode in enumerate(teacher.modes):
            if (owner := teacher.owner(mode)) in ids and mode.label >= 0 and mode.weight > 0:
                rows[ids.index(owner), mode.label] = row
        self.rows = rows.to(teacher.codes.device)

    def labels(self, images: Tensor, positions: Tensor) -> Tensor:
        return self.bank.unchecked(images, positions).masked_fill(self.rows[positions] < 0, -torch.inf).argmax(1)

    def modes(self, images: Tensor, positions: Tensor) -> Tensor:
        return self.rows[positions, self.labels(images, positions)]
