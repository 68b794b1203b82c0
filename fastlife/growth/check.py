"""The expansion check: a rule scores new images against each domain, and chooses one of them or none."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypedDict

import torch
from torch import Tensor

from fastlife.config import number
from fastlife.data.tensors import tensors
from fastlife.errors import InputError
from fastlife.features import extractors
from fastlife.growth.calibration import Sample
from fastlife.memories import Memories, Memory, Replay
from fastlife.memories.contents import Domain
from fastlife.ops import Moments
from fastlife.training import distributed
from fastlife.types import Array


@dataclass(frozen=True)
class RuleSettings:
    threshold: float = number(0.1, 0, 1e9)
    features: str = "appearance"
    check_images: int = number(5000, 4, 10**6)


class Rule(Protocol):
    """A rule that names this as a base gets these defaults."""

    Settings: ClassVar[type] = RuleSettings  # a subclass of it gives the rule its own threshold, or other settings
    reads_features: ClassVar[bool] = False  # whether it reads the setting `features`
    keeps_features: ClassVar[bool] = False  # whether each domain's signature must hold their moments

    def scores(self, check: "Check") -> dict[int, float]:
        """By domain id. Higher is less familiar."""

    def choose(self, scores: dict[int, float], threshold: float) -> int | None:
        """Eqs. 5.6 and 5.7: the nearest domain, unless even that is above the threshold."""
        nearest = min(scores, key=scores.__getitem__)
        return nearest if scores[nearest] <= threshold else None


class Decision(TypedDict):
    decision: str  # expand or reuse
    expert: int | None  # the one to reuse
    scores: list[float]  # in the order of `experts`
    experts: list[int]
    threshold: float
    rule: str


@dataclass
class Check:
    """New images, and all that a rule may compare them with."""

    pixels: Array  # in random order
    name: str  # the rule's
    rule: Rule
    settings: RuleSettings
    memories: Memories
    replay: Replay
    extractors: extractors.Extractors
    embeddings: Array | None = None  # the backbone's features of the same images, at their own resolution

    def __post_init__(self) -> None:
        self.domains = self.memories.domains
        self.device = self.extractors.device
        self.sample = functools.cache(self._sample)

    def _sample(self, features: str) -> Sample:
        """Each rank extracts its share of the images, and all merge the shares in the same order."""
        if features == extractors.BACKBONE and self.embeddings is not None:
            return Sample(Moments.of(self.embeddings[::2]), Moments.of(self.embeddings[1::2]))
        halves = []
        for half in (self.pixels[::2], self.pixels[1::2]):
            mine = half[distributed.rank() :: distributed.world()]
            own = extractors.moments(self.extractors[features], mine, self.device) if len(mine) else None
            halves.append(functools.reduce(Moments.__add__, filter(None, distributed.gather(own))))
        return Sample(*halves)

    def signature(self) -> dict[str, Moments]:
        """What the images add to their domain's."""
        names = ["appearance", self.settings.features] if self.rule.keeps_features else ["appearance"]
        return {name: self.sample(name).moments for name in names}

    def against_replay(self, measure: Callable[[Memory, Tensor, Tensor], Tensor]) -> dict[int, Tensor]:
        """By domain, measure(its memory, generated images, as many new ones), batch after batch."""
        table, results = self.replay.table, {}
        for domain in self.domains.values():
            memory = self.memories.holder(domain)
            source = self.replay.of(table.weights(withheld=True) * (table.domain == domain.id))
            if source is None or not memory.is_expert:
                raise InputError(f"the rule {self.name} needs experts that generate; use the rule frechet")
            with distributed.alone():
                batches = tensors(self.pixels, self.device)
                results[domain.id] = torch.cat([measure(memory, source(len(new)).images, new) for new in batches])
        return results

    @functools.cached_property
    def scores(self) -> dict[int, float]:
        with torch.no_grad():
            return distributed.agreed(self.rule.scores(self)) if self.domains else {}

    def familiar(self) -> Domain | None:
        """The domain that the images belong to, if there is one."""
        chosen = self.rule.choose(self.scores, self.settings.threshold) if self.scores else None
        return None if chosen is None else self.domains[chosen]

    def decision(self, reused: Domain | None) -> Decision:
        by_expert: dict[int, list[float]] = {}
        for domain, score in self.scores.items():
            by_expert.setdefault(self.memories.holder(self.domains[domain]).contents.id, []).append(score)
        return Decision(
            decision="reuse" if reused else "expand",
            expert=self.memories.holder(reused).contents.id if reused else None,
            scores=[min(by_expert[expert]) for expert in sorted(by_expert)],
            experts=sorted(by_expert),
            threshold=self.settings.threshold,
            rule=self.name,
        )
