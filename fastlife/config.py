"""A run's settings. Users give them by flat names; each part declares its own as a dataclass, and takes those."""

import dataclasses
import tomllib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastlife.errors import InputError, unknown

FOR_PHOTOS = "for_photos"  # until a run has seen images: the settings that it will take if they are photographs


def number(default: Any, low: float, high: float, adjustable: bool = False) -> Any:
    """An adjustable setting may change between tasks."""
    return field(default=default, metadata={"range": (low, high), "adjustable": adjustable})


def choice(default: Any, *others: Any) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class NoSettings:
    """For a part that has none."""


@dataclass(frozen=True)
class RunSettings:
    """What the images are, and which parts learn them."""

    method: str = "dts"
    preset: str = choice("default", "paper")
    size: int = choice(32, 64, 128)
    channels: int = choice(3, 1)
    seed: int = number(0, 0, 2**63 - 1)
    private: bool = field(default=True, metadata={"adjustable": True})
    network: str = "conv"
    expert: str = "gan"
    student: str = "auto"
    rule: str = "frechet"
    backbone: str = "auto"
    backbone_side: int = number(224, 8, 2048)  # for the user's own module
    bits: int = number(0, 0, 16, adjustable=True)  # of the data in 16-bit files; 0 where nobody has said


@dataclass(frozen=True)
class Config(RunSettings):
    parts: Mapping[str, Any] = field(default_factory=dict)  # every other setting

    @classmethod
    def from_flat(cls, settings: Mapping[str, Any]) -> "Config":
        own = defaults(RunSettings)
        parts = {name: value for name, value in settings.items() if name not in own}
        return cls(**{name: settings[name] for name in own if name in settings}, parts=parts)

    def flat(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in defaults(RunSettings)} | dict(self.parts)

    def changed(self, **settings: Any) -> "Config":
        return self.from_flat(self.flat() | settings)

    def settled(self, photos: bool) -> "Config":
        """Once the kind of image is known."""
        settings = self.flat()
        for_photos = settings.pop(FOR_PHOTOS, {})
        return self.from_flat(settings | for_photos if photos else settings)

    def of[T](self, kind: type[T]) -> T:
        """One part's settings."""
        return kind(**{name: self.parts[name] for name in defaults(kind) if name in self.parts})


@dataclass(frozen=True)
class Call:
    """Options of one `fastlife learn`, which a config file may hold too. The run does not keep them."""

    steps: int = number(0, 1, 10**7)  # by the number of images
    minutes: float = number(0.0, 0.001, 10**6)
    labels: bool = False
    label_file: str = ""
    skip_unreadable: bool = False
    device: str = "auto"
    backend: str = "auto"


def defaults(kind: Any) -> dict[str, Any]:
    return {setting.name: setting.default for setting in dataclasses.fields(kind)}


def adjustable(kinds: Iterable[Any]) -> set[str]:
    return {
        setting.name for kind in kinds for setting in dataclasses.fields(kind) if setting.metadata.get("adjustable")
    }


def _parsed(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def _checked_value(setting: dataclasses.Field[Any], kind: type, value: Any) -> Any:
    name, limits = setting.name, setting.metadata
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, str) and kind is not str:  # a number in quotes
        value = _parsed(value.lower())
    if isinstance(value, str) and (name == "method" or "choices" in limits):
        value = value.lower()
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind:
        raise InputError(f"{name} must be of type {kind.__name__}, not {value!r}")
    if "choices" in limits and value not in limits["choices"]:
        raise InputError(f"{name} must be one of {', '.join(map(str, limits['choices']))}, not {value!r}")
    if "range" in limits and not limits["range"][0] <= value <= limits["range"][1]:
        raise InputError(f"{name} must be from {limits['range'][0]} to {limits['range'][1]}, not {value!r}")
    return value


def checked(options: Mapping[str, Any], kinds: Iterable[Any]) -> dict[str, Any]:
    """The options, each checked against the first of the dataclasses `kinds` that declares it."""
    declared: dict[str, tuple[dataclasses.Field[Any], Any]] = {}
    for kind in kinds:
        for setting in dataclasses.fields(kind):
            declared.setdefault(setting.name, (setting, kind))
    result = {}
    for name, value in options.items():
        if name not in declared:
            raise unknown("setting", name, declared)
        setting, kind = declared[name]
        result[name] = _checked_value(setting, typing.get_type_hints(kind)[name], value)
    return result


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
    return name.strip(), _parsed(value)
