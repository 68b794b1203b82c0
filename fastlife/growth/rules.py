"""Expansion rules. To add one, write a `Rule` and name it in `RULES`.

A published threshold holds only for the features that it was published with, so a rule brings both.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastlife.config import number
from fastlife.errors import InputError
from fastlife.features.extractors import extract
from fastlife.growth.check import Check, Rule, RuleSettings
from fastlife.memories import Memory
from fastlife.memories.vae import VaeExpert
from fastlife.ops import FrechetIndex

INCEPTION = "inception_v3.tv_in1k"


class Frechet(Rule):
    """Real against real: the new images against each domain's signature, calibrated."""

    reads_features = keeps_features = True

    def scores(self, check: Check) -> dict[int, float]:
        signatures = [domain.signature[check.settings.features] for domain in check.domains.values()]
        return dict(zip(check.domains, check.sample(check.settings.features).scores(signatures), strict=True))


@dataclass(frozen=True)
class KfdSettings(RuleSettings):
    threshold: float = number(150.0, 0, 1e9)
    features: str = INCEPTION


class Kfd(Rule):
    """Eq. 5.4: the plain Fréchet distance to each expert's generated images."""

    Settings: ClassVar[type] = KfdSettings
    reads_features = True

    def scores(self, check: Check) -> dict[int, float]:
        extractor, index = check.extractors[check.settings.features], FrechetIndex()
        for features in check.against_replay(lambda memory, generated, new: extract(extractor, generated)).values():
            index.add(features)
        distances = index.distances(check.sample(check.settings.features).moments).tolist()
        return dict(zip(check.domains, distances, strict=True))


@dataclass(frozen=True)
class KiamSettings(KfdSettings):
    threshold: float = number(100.0, 0, 1e9)


class Kiam(Kfd):
    """Eq. 6.3: only the frozen experts are asked, and only the newest goes on learning."""

    Settings: ClassVar[type] = KiamSettings

    def choose(self, scores: dict[int, float], threshold: float) -> int | None:
        *frozen, newest = scores
        return newest if any(scores[domain] < threshold for domain in frozen) else None


@dataclass(frozen=True)
class StudentEvaluationSettings(RuleSettings):
    threshold: float = number(50.0, 0, 1e9)


class StudentEvaluation(Rule):
    """Eq. 5.5: the gap in the student's mean loss."""

    Settings: ClassVar[type] = StudentEvaluationSettings

    def scores(self, check: Check) -> dict[int, float]:
        student = check.replay.student

        def gaps(memory: Memory, generated: Tensor, new: Tensor) -> Tensor:
            expert = torch.full((len(new),), memory.contents.id, device=new.device)
            return student.elbo(generated, expert, None).loss - student.elbo(new, expert, None).loss

        return {domain: float(found.mean().abs()) for domain, found in check.against_replay(gaps).items()}


@dataclass(frozen=True)
class ElboSettings(RuleSettings):
    threshold: float = number(180.0, 0, 1e9)


class Elbo(Rule):
    """Eq. 4.3: the mean gap in each component's own ELBO."""

    Settings: ClassVar[type] = ElboSettings

    def scores(self, check: Check) -> dict[int, float]:
        def gaps(memory: Memory, generated: Tensor, new: Tensor) -> Tensor:
            if not isinstance(memory, VaeExpert):
                raise InputError("the rule elbo needs VAE experts; set expert to vae")
            drawable = [not cluster.rare for cluster in memory.contents.clusters]
            codes = memory.contents.codes[drawable].mean(0).expand(len(new), -1)
            return memory.loss(generated, codes) - memory.loss(new, codes)

        return {domain: float(found.abs().mean()) for domain, found in check.against_replay(gaps).items()}


class Always(Rule):
    def scores(self, check: Check) -> dict[int, float]:
        return {}


class Never(Rule):
    def scores(self, check: Check) -> dict[int, float]:
        return dict.fromkeys(check.domains, 0.0)


RULES: dict[str, type[Rule]] = {
    "frechet": Frechet,
    "kfd": Kfd,
    "kiam": Kiam,
    "se": StudentEvaluation,
    "elbo": Elbo,
    "always": Always,
    "never": Never,
}
