"""Distances, moments and the expansion check, as pieces of work to time. Building a case checks that its ways agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastlife import ops
from fastlife.devices import CPU
from fastlife.features import extractors
from fastlife.growth.calibration import CAUTION, FEW, Sample
from fastlife.memories.experts import Expert
from fastlife.nn import bank, pretrained
from fastlife.speed import stock
from fastlife.speed.steps import taught
from fastlife.speed.stock import Factored
from fastlife.speed.timing import Case, Work, agree


def _features(rows: int, columns: int, device: torch.device, shift: float = 0.0) -> Tensor:
    """Like a network's: non-negative, and correlated."""
    mixing = torch.randn(64, columns, device=device) / 8
    noise = 0.5 * torch.randn(rows, columns, device=device)
    return (torch.randn(rows, 64, device=device) @ mixing + noise + shift).relu()


def _checked(name: str, device: torch.device, ours: Work, others: dict[str, Work], tolerance: float = 1e-5) -> Case:
    for work in others.values():
        agree(torch.as_tensor(ours()).cpu(), work().cpu(), tolerance)
    return Case(name, device, ours, others)


def _each_way(work: Callable[[Any], Tensor]) -> dict[str, Work]:
    """work(how to find singular values)."""
    return {name: lambda way=way: work(way) for name, way in stock.SINGULAR_VALUES.items()}  # type: ignore[misc]


def distance(rows: int, columns: int, device: torch.device = CPU, peer: Any = None) -> Case:
    """Against the same algorithm in PyTorch. A `peer`, a name and a function of the two sets, may have another."""
    x, y = _features(rows, columns, device), _features(rows, columns, device, 0.1)
    others = _each_way(lambda way: stock.factored_distance(Factored.of(x), Factored.of(y), way))
    if peer:
        others = {peer[0]: lambda: peer[1](x, y)}
    return _checked(f"Fréchet distance, {rows} x {columns}", device, lambda: ops.frechet_distance(x, y), others, 1e-4)


def to_many(sets: int, rows: int, columns: int, device: torch.device = CPU, nearest: bool = False) -> Case:
    """`distances` to sets so alike that no bound rules one out or, with `nearest`, that of distinct sets."""
    known = [_features(2 * rows, columns, device, 0.2 * i * nearest) for i in range(sets)]
    query, index = known[sets // 2][rows:], ops.FrechetIndex()
    for x in known:
        index.add(x[:rows])
    stack = Factored.of(torch.stack(known)[:, :rows])

    def theirs(way: Any) -> Tensor:
        found = stock.factored_distance(stack, Factored.of(query), way)
        return found.min() if nearest else found

    ours: Work = (lambda: index.nearest(query)[1]) if nearest else (lambda: index.distances(query))
    name = f"nearest of {sets} distinct sets" if nearest else f"distances to {sets} alike sets"
    return _checked(f"{name}, {rows} x {columns}", device, ours, _each_way(theirs))


def moments(rows: int, columns: int, device: torch.device = CPU, backend: str = "auto") -> Case:
    x = _features(rows, columns, device)
    name = f"moments, {rows} x {columns}" + ("" if backend == "auto" else f", {backend}")
    others = {"torch.cov": lambda: x.double().T.cov()}
    return _checked(name, device, lambda: ops.Moments.of(x, backend).covariance, others, 1e-10)


def _stock_extractor(features: str, device: torch.device) -> extractors.Extractor:
    if features in extractors.BUILT_IN:
        return extractors.BUILT_IN[features]
    return pretrained.extractor(features, device, "reference")


def expansion_check(experts: int = 8, images: int = 1000, device: torch.device = CPU, **settings: Any) -> Case:
    """The default rule: the new images' moments against stored ones. The baseline has those factored beforehand."""
    images = max(images, FEW)  # the baseline does not simulate the noise of smaller sets
    learner, new = taught(experts, images, device, check_images=images, **settings)
    c, features = learner.config, learner.config.parts["features"]
    own, function = learner.state.extractors[features], _stock_extractor(features, device)
    signatures = [domain.signature[features] for domain in learner.state.memories.domains.values()]
    known = [Factored.of_moments(signature.mean, signature.covariance) for signature in signatures]
    pixels = learner.state.check(new).pixels

    def theirs(way: Any) -> Tensor:
        rows = extractors.rows(function, pixels, device)
        whole, halves = Factored.of(rows), (Factored.of(rows[::2]), Factored.of(rows[1::2]))
        noise = CAUTION * stock.factored_distance(*halves, way) / 4 * (1 + images / signatures[0].count)
        distances = torch.stack([stock.factored_distance(other, whole, way) for other in known])
        return (distances - noise).clamp(min=0) / (torch.stack([other.trace for other in known]) + whole.trace) * 2

    def ours() -> Tensor:
        check = learner.state.check(new)
        check.pixels = pixels
        return torch.tensor(list(check.scores.values()))

    name = f"expansion check on signatures, {experts} experts, {images} of {c.size}x{c.size}x{c.channels}, {features}"
    case = _checked(name, device, ours, _each_way(theirs), 1e-3)
    rows = extractors.rows(own, pixels, device)
    halves = [ops.Moments.of(rows[start::2]) for start in (0, 1)]
    case.parts = {
        "features": lambda: extractors.rows(own, pixels, device),
        "moments": lambda: ops.Moments.of(rows[::2]) + ops.Moments.of(rows[1::2]),
        "eigenproblems": lambda: Sample(*halves).scores(signatures),
    }
    return case


def generated_check(experts: int = 8, images: int = 1000, device: torch.device = CPU, **settings: Any) -> Case:
    """The published rule: each expert generates as many images, and their features meet the new images'."""
    learner, new = taught(experts, images, device, **settings)
    c, features = learner.config, learner.config.parts["features"]
    own, function = learner.state.extractors[features], _stock_extractor(features, device)
    samplers = [memory.sampler() for memory in learner.state.memories if isinstance(memory, Expert)]
    inputs = torch.randn(images, samplers[0].get_parameter("layers.0.weight").shape[1], device=device).split(256)
    generators, together = (
        [stock.in_layout(sampler.layers, torch.channels_last) for sampler in samplers],
        bank(samplers),
    )

    def features_of(expert: int) -> Tensor:
        batches = (together(z, torch.full((len(z),), expert, device=device)) for z in inputs)
        return torch.cat([extractors.extract(own, x) for x in batches])

    def drawn() -> list[Tensor]:
        """The features of each expert's images, then of the new ones."""
        return [*map(features_of, range(len(samplers))), extractors.rows(own, new.pixels, device)]

    def scores(sets: list[Any]) -> Tensor:
        index = ops.FrechetIndex()
        for known in sets[:-1]:
            index.add(known)
        return index.distances(sets[-1])

    @torch.no_grad()
    def theirs(way: Any) -> Tensor:
        rows = torch.stack([torch.cat([extractors.extract(function, g(z)) for z in inputs]) for g in generators])
        return stock.factored_distance(
            Factored.of(rows), Factored.of(extractors.rows(function, new.pixels, device)), way
        )

    name = f"expansion check by generating, {experts} experts, {images} of {c.size}x{c.size}x{c.channels}, {features}"
    case, rows = _checked(name, device, lambda: scores(drawn()), _each_way(theirs), 1e-3), drawn()
    few = images <= rows[0].shape[1]  # the rows then stand for their covariance
    sets = rows if few else [ops.Moments.of(x) for x in rows]
    case.parts = {
        "features": drawn,
        "moments": lambda: few or [ops.Moments.of(x) for x in rows],
        "eigenproblems": lambda: scores(sets),
    }
    return case
