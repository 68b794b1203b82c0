"""A run's settings: their defaults, each method's presets, and their checks. docs/settings.md explains each."""

import difflib
import math
import re
import tomllib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fastlife.errors import InputError


def _number(default: Any, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _choice(default: Any, *others: Any) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Config:
    method: str = "dts"
    preset: str = _choice("default", "paper")
    size: int = _choice(32, 64, 128)
    channels: int = _choice(3, 1)
    seed: int = _number(0, 0, 2**63 - 1)

    # Training
    epochs: float = _number(10.0, 0.001, 10_000)
    min_steps: int = _number(1000, 1, 10**7)
    max_steps: int = _number(2500, 1, 10**7)
    classifier_effort: float = _number(1.0, 0.001, 1000)
    batch: int = _number(64, 2, 4096)
    student_batch: int = _number(128, 2, 4096)
    learning_rate: float = _number(2e-3, 1e-8, 1e6)
    expert_learning_rate: float = _number(1e-3, 1e-8, 1e6)
    critic_learning_rate: float = _number(3e-3, 1e-8, 1e6)
    schedule: bool = True  # warm-up, decay and weight averaging
    bfloat16: bool = True  # on a GPU
    private: bool = True

    # Networks
    network: str = "conv"
    width: int = _number(32, 2, 512)
    student_width: int = _number(32, 2, 512)
    classifier: str = _choice("own", "reader")
    classifier_width: int = _number(32, 2, 512)
    latent: int = _number(64, 1, 1024)
    expert_latent: int = _number(64, 1, 1024)

    # Teacher
    expert: str = "gan"
    conditional: bool = True
    clusters: int = _number(30, 1, 1024)
    solvers: bool = False
    shared_trunk: bool = False
    penalty: float = _number(1.0, 0, 1e4)
    expert_kl_weight: float = _number(0.25, 0, 1e4)
    max_experts: int = _number(32, 2, 4096)
    pruning: str = _choice("merge", "remove")

    # Expansion
    rule: str = "frechet"
    threshold: float = _number(0.1, 0, 1e9)
    features: str = "appearance"
    check_images: int = _number(5000, 4, 10**6)

    # Student
    kl_weight: float = _number(0.1, 0, 1e4)
    likelihood: str = _choice("gaussian", "bernoulli")
    prior: str = _choice("bounded", "index", "zero")
    decoder_sees_expert: bool = False
    decoder_sees_label: bool = False
    gumbel: bool = False
    disentangle: bool = False
    augment: float = _number(1.0, 0, 4)
    smoothing: float = _number(0.1, 0, 0.9)
    echo: float = _number(0.75, 0, 1)
    distil: float = _number(0.75, 0, 1)
    min_new_share: float = _number(0.5, 0, 1)

    # One method each
    memory: int = _number(8192, 512, 10**6)  # cgkd
    updates_per_batch: float = _number(2.5, 0.01, 10**4)  # cgkd
    unlabelled_weight: float = _number(1.0, 0, 1e4)  # lgaa
    cycle_weight: float = _number(1.0, 0, 1e4)  # cycle-cvae
    memory_weight: float = _number(1.0, 0, 1e4)  # cycle-cvae
    reservoir: int = _number(2000, 1, 10**7)  # reservoir

    def steps_for(self, images: int, pace: float = 1.0) -> int:
        return max(math.ceil(pace * self.min_steps), min(self.max_steps, math.ceil(self.epochs * images / self.batch)))


# What a run may change between tasks.
ADJUSTABLE = (
    "epochs",
    "min_steps",
    "max_steps",
    "max_experts",
    "private",
    "learning_rate",
    "expert_learning_rate",
    "critic_learning_rate",
)


@dataclass(frozen=True)
class Call:
    """Options of one `fastlife learn`, which a config file may hold too. The run does not keep them."""

    steps: int = _number(0, 1, 10**7)  # by the number of images
    labels: bool = False
    device: str = "auto"
    backend: str = "auto"


# The thesis's training and networks, which its four methods share.
_THESIS = {
    "epochs": 20.0, "min_steps": 1, "max_steps": 10**7, "schedule": False, "penalty": 10.0,
    "learning_rate": 2e-4, "expert_learning_rate": 2e-4, "critic_learning_rate": 2e-4,
    "network": "thesis", "latent": 100, "expert_latent": 100, "kl_weight": 1.0, "expert_kl_weight": 1.0,
    "prior": "zero", "augment": 0.0, "distil": 0.0, "echo": 0.0, "min_new_share": 0.0, "max_experts": 4096,
    "classifier": "reader", "smoothing": 0.0, "private": False,
}  # fmt: skip
_INCEPTION = {"features": "inception_v3.tv_in1k", "conditional": False, "solvers": True}
_SEES_BOTH = {"decoder_sees_expert": True, "decoder_sees_label": True}
_NO_TEACHER = {"expert": "none"}

# For each method: what it always changes, and what its `paper` preset changes on top.
PRESETS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "dts": (
        {},
        _THESIS | _INCEPTION | _SEES_BOTH | {"rule": "kfd", "threshold": 150.0, "prior": "index", "gumbel": True},
    ),
    "cgkd": (
        {},
        _THESIS | _INCEPTION | {
            "rule": "kiam", "threshold": 100.0, "check_images": 200, "memory": 5000, "updates_per_batch": 78.0,
            "latent": 200, "expert_latent": 200, "kl_weight": 0.01, "pruning": "remove", "max_experts": 10,
        },
    ),
    "gmm": (
        {"expert": "vae", "solvers": True, "expert_learning_rate": 2e-3},
        _THESIS | {"rule": "elbo", "threshold": 180.0, "shared_trunk": True},
    ),
    "lgaa": (
        _NO_TEACHER | _SEES_BOTH | {"prior": "zero", "kl_weight": 0.5},
        _THESIS | {
            "rule": "always", "latent": 256, "gumbel": True, "student_batch": 64, "conditional": False,
            "learning_rate": 1e-3, "expert_learning_rate": 1e-3, "critic_learning_rate": 1e-3,
        },
    ),
    "cycle-cvae": (
        _NO_TEACHER | {
            "decoder_sees_label": True, "prior": "zero", "latent": 32, "cycle_weight": 0.1, "student_batch": 64,
            "distil": 0.5,
        },
        _THESIS | {
            "network": "mlp", "student_width": 32, "latent": 2, "likelihood": "bernoulli", "learning_rate": 1e-3,
            "cycle_weight": 1.0, "kl_weight": 4.0,
        },
    ),
    "finetune": (_NO_TEACHER, None),
    "reservoir": (_NO_TEACHER, None),
    "joint": (_NO_TEACHER | {"reservoir": 10**7}, None),
    "lts": ({"rule": "never"}, None),
}  # fmt: skip
# What a rule brings with it. A published threshold holds only for the features that it was published with.
_RULE_SETTINGS: dict[str, dict[str, Any]] = {
    "frechet": {"threshold": 0.1},
    "kfd": {"threshold": 150.0, "features": "inception_v3.tv_in1k"},
    "kiam": {"threshold": 100.0, "features": "inception_v3.tv_in1k"},
    "se": {"threshold": 50.0},
    "elbo": {"threshold": 180.0},
}


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    known = list(known)
    near = difflib.get_close_matches(str(name), known, 1, 0.5 if len(known) < 12 else 0)
    return InputError(
        f"unknown {kind} {name!r}; " + (f"did you mean {near[0]}?" if near else f"use {', '.join(known)}")
    )


def checked(options: Mapping[str, Any], kind: Any = Config, others: Any = Config) -> dict[str, Any]:
    """The options that belong to the dataclass `kind`. Any that belong neither to it nor to `others` are refused."""
    known, types = {f.name: f for f in (*fields(others), *fields(kind))}, typing.get_type_hints(kind)
    result = {}
    for name, value in options.items():
        if name not in known:
            raise unknown("setting", name, known)
        if name not in types:
            continue
        value = value.item() if hasattr(value, "item") else value
        value = float(value) if types[name] is float and type(value) is int else value
        limits = known[name].metadata
        if type(value) is not types[name]:
            raise InputError(f"{name} must be of type {types[name].__name__}, not {value!r}")
        if "choices" in limits and value not in limits["choices"]:
            raise InputError(f"{name} must be one of {', '.join(map(str, limits['choices']))}, not {value!r}")
        if "range" in limits and not limits["range"][0] <= value <= limits["range"][1]:
            raise InputError(f"{name} must be from {limits['range'][0]} to {limits['range'][1]}, not {value!r}")
        result[name] = value
    return result


def configure(**options: Any) -> Config:
    """The method's preset, with `options` on top."""
    options = checked(options)
    method = options.get("method", Config.method)
    if method not in PRESETS:
        raise unknown("method", method, PRESETS)
    always, paper = PRESETS[method]
    if options.get("preset") == "paper":
        if paper is None:
            raise InputError(f"{method} is a baseline and has no paper preset; leave the preset out")
        always = always | paper
    return Config(**(always | _RULE_SETTINGS.get(options.get("rule", ""), {}) | options))


def continued(saved: Mapping[str, Any], given: Mapping[str, Any], run: object) -> Config:
    """A run's settings with `given` on top, which may change only the adjustable ones."""
    config, given = Config(**saved), checked(given)
    if given.get("features") == re.sub(r"\.[^@]*", "", config.features):  # the run has added its weights' tag
        del given["features"]
    for name, value in given.items():
        if name not in ADJUSTABLE and value != (own := getattr(config, name)):
            raise InputError(f"{run} was made with {name} {own}, not {value}; leave the option out, or start a new run")
    return replace(config, **given)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is TOML or bare text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} is not a setting; write NAME=VALUE")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.strip(), value.strip()
