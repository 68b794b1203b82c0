"""Expansion rules. A rule scores new images against each domain; above the threshold they are unfamiliar.

To add one, put a function of a `Check` in `RULES`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from fastlife import ops
from fastlife.config import Config, unknown
from fastlife.errors import InputError
from fastlife.ops import FrechetIndex, Moments, frechet_distance
from fastlife.ops.frechet import Gaussian
from fastlife.parts import features
from fastlife.parts.experts import VaeExpert, generator_input
from fastlife.parts.student import Student
from fastlife.parts.teacher import Teacher
from fastlife.parts.vae import Posterior, reconstruction_error, vae_loss
from fastlife.training import distributed
from fastlife_export.preprocess import Array

CAUTION = 1.5  # how many times the expected sampling noise is taken off, so that small sets raise no false alarm
FEW, SIMULATIONS = 100, 16  # the halves of fewer images understate the noise, so it is simulated too


class Decision(TypedDict):
    decision: str  # expand or reuse
    expert: int | None  # the one to reuse
    scores: list[float]  # in the order of `experts`
    experts: list[int]
    threshold: float
    rule: str


def simulated_noise(known: Moments, count: int) -> float:
    """The mean distance from a Gaussian to `count` samples of it."""
    gaussian, generator = Gaussian(known, "auto"), torch.Generator().manual_seed(0)
    noise = torch.randn(SIMULATIONS, count, gaussian.factor.shape[1], dtype=torch.float64, generator=generator)
    sets = gaussian.mean + noise @ gaussian.factor.T
    return sum(float(gaussian.distance(Gaussian(rows, "auto"))) for rows in sets) / SIMULATIONS


class Sample:
    """The moments of some features, and their sampling noise as measured between the two halves."""

    def __init__(self, first: Moments, second: Moments) -> None:
        self.halves, self.moments = (first, second), first + second

    @functools.cached_property
    def noise(self) -> float:
        return float(frechet_distance(*self.halves)) / 4

    def score(self, known: Moments, distance: float) -> float:
        """The part of their Fréchet distance that sampling does not explain, in units of the sets' spread.

        The noise in a distance goes as 1/n + 1/m, which is 4/n between halves.
        """
        spread = float(self.moments.covariance.trace() + known.covariance.trace()) / 2
        count = self.moments.count
        noise = max(self.noise, simulated_noise(known, count)) if count < FEW else self.noise
        return max(0.0, distance - CAUTION * noise * (1 + count / known.count)) / (spread + 1e-9)


@dataclass
class Check:
    """New images, and what they are compared with."""

    pixels: Array  # in random order
    config: Config
    teacher: Teacher
    student: Student
    extractor: Callable[[str], features.Extractor]
    device: torch.device
    backend: str

    def __post_init__(self) -> None:
        self.sample = functools.cache(self._sample)

    def _sample(self, name: str) -> Sample:
        """Each rank extracts its share of the images, and all merge the shares in the same order."""
        halves = []
        for half in (self.pixels[::2], self.pixels[1::2]):
            mine = half[distributed.rank() :: distributed.world()]
            own = features.moments(self.extractor(name), mine, self.device) if len(mine) else None
            halves.append(functools.reduce(Moments.__add__, filter(None, distributed.gather(own))))
        return Sample(*halves)

    def signature(self) -> dict[str, Moments]:
        names = ["appearance", *[self.config.features] * (self.config.rule == "frechet")]
        return {name: self.sample(name).moments for name in names}

    @property
    def domains(self) -> list[int]:
        return list(self.teacher.held)

    def against_replay(self, measure: Callable[[int, Tensor, Tensor], Tensor]) -> list[Tensor]:
        """measure(expert, images, modes) on as many generated images of each domain as there are new ones."""
        results = []
        for domain in self.domains:
            own = torch.tensor([mode.domain == domain for mode in self.teacher.modes])
            weights = self.teacher.weights(withheld=True) * own
            replay, expert = self.teacher.replay(weights, self.backend), self.teacher.domains[domain].expert
            if replay is None or expert is None:
                raise InputError(f"the rule {self.config.rule} needs experts that generate; use the rule frechet")
            with distributed.alone():
                results.append(torch.cat([measure(expert, *replay(len(x))) for x in self.batches()]))
        return results

    def batches(self) -> list[Tensor]:
        return list(features.tensors(self.pixels, self.device))


def frechet(check: Check) -> dict[int, float]:
    """Real against real: the new images against each domain's signature, calibrated."""
    sample, index = check.sample(check.config.features), FrechetIndex()
    known = [check.teacher.domains[domain].signature[check.config.features] for domain in check.domains]
    for moments in known:
        index.add(moments)
    return dict(zip(check.domains, map(sample.score, known, index.distances(sample.moments).tolist()), strict=True))


def kfd(check: Check) -> dict[int, float]:
    """Eq. 5.4: the plain Fréchet distance to each expert's generated images."""
    function, index = check.extractor(check.config.features), FrechetIndex()
    for rows in check.against_replay(lambda expert, x, modes: features.extract(function, x)):
        index.add(rows)
    return dict(zip(check.domains, index.distances(check.sample(check.config.features).moments).tolist(), strict=True))


def _loss_gap(check: Check, loss: Callable[[int, Tensor], Tensor], paired: bool) -> dict[int, float]:
    def gap(expert: int, images: Tensor, modes: Tensor) -> Tensor:
        return loss(expert, images) - loss(expert, next(real))

    real = iter(check.batches() * len(check.domains))
    gaps = check.against_replay(gap)
    return {d: float(g.abs().mean() if paired else g.mean().abs()) for d, g in zip(check.domains, gaps, strict=True)}


def student_evaluation(check: Check) -> dict[int, float]:
    """Eq. 5.5: the gap in the student's mean loss."""

    def loss(expert: int, x: Tensor) -> Tensor:
        return check.student.fit(x, torch.full((len(x),), expert, device=x.device), None, check.backend).loss

    return _loss_gap(check, loss, paired=False)


def elbo(check: Check) -> dict[int, float]:
    """Eq. 4.3: the mean gap in each component's own ELBO."""

    def loss(expert: int, x: Tensor) -> Tensor:
        vae = check.teacher[expert]
        if not isinstance(vae, VaeExpert):
            raise InputError("the rule elbo needs VAE experts; set expert to vae")
        codes = check.teacher.codes[check.teacher.modes_of(expert)].mean(0).expand(len(x), -1)
        posterior = Posterior.of(ops.forward(vae.encoder, x, check.backend))
        output = ops.forward(vae.generator, generator_input(posterior.sample(), codes), check.backend)
        return vae_loss(reconstruction_error(output, x), posterior.divergence(), check.config.expert_kl_weight)

    return _loss_gap(check, loss, paired=True)


RULES: dict[str, Callable[[Check], dict[int, float]]] = {
    "frechet": frechet,
    "kfd": kfd,
    "kiam": kfd,  # eq. 6.3, which `decide` reads differently
    "se": student_evaluation,
    "elbo": elbo,
    "always": lambda check: {},
    "never": lambda check: dict.fromkeys(check.domains, 0.0),
}


ON_FEATURES = ("frechet", "kfd", "kiam")  # the rules that read the setting `features`


def require_rule(name: str) -> None:
    if name not in RULES:
        raise unknown("rule", name, RULES)


@torch.no_grad()
def decide(check: Check) -> tuple[Decision, int | None]:
    """Eqs. 5.6 and 5.7. Also returns the domain that the images belong to, if there is one."""
    config, domains = check.config, check.teacher.domains
    scores = distributed.agreed(RULES[config.rule](check)) if check.domains else {}
    domain = min(scores, key=scores.__getitem__, default=None)
    if config.rule == "kiam" and scores:  # only the frozen experts are asked, and only the newest goes on learning
        *frozen, domain = scores
        domain = domain if min((scores[d] for d in frozen), default=float("inf")) < config.threshold else None
    elif domain is not None and scores[domain] > config.threshold:
        domain = None
    experts = [expert for expert in check.teacher.ids if any(domains[d].expert == expert for d in scores)]
    decision = Decision(
        decision="expand" if domain is None else "reuse",
        expert=None if domain is None else domains[domain].expert,
        scores=[min(score for d, score in scores.items() if domains[d].expert == expert) for expert in experts],
        experts=experts,
        threshold=config.threshold,
        rule=config.rule,
    )
    return decision, domain
