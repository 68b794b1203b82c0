"""From the options that a user gives to a run's settings. docs/settings.md explains each."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from fastlife.config import FOR_PHOTOS, Config, RunSettings, adjustable, checked, defaults
from fastlife.errors import InputError, look_up
from fastlife.growth.check import RuleSettings
from fastlife.growth.pruning import PruningSettings
from fastlife.growth.rules import RULES
from fastlife.memories import EXPERTS
from fastlife.methods import METHODS
from fastlife.nn.backbones import NAMED
from fastlife.students import STUDENTS
from fastlife.students.classification import ClassifierSettings
from fastlife.training.settings import TrainingSettings

log = logging.getLogger("fastlife")


def declarations() -> list[type]:
    """The dataclasses of all the parts that have settings. The first to declare a setting gives its usual default."""
    methods = METHODS.values()
    parts: list[Any] = [*STUDENTS.values(), *EXPERTS.values(), *RULES.values()]
    parts += [method.parts.memory for method in methods if method.parts.memory]
    shared = [RunSettings, TrainingSettings, ClassifierSettings, RuleSettings, PruningSettings]
    return [*shared, *(part.Settings for part in parts), *(method.settings for method in methods)]


def usual_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for kind in declarations():
        settings |= {name: value for name, value in defaults(kind).items() if name not in settings}
    return settings


def configure(**options: Any) -> Config:
    """The parts' defaults, then the rule's, then the method's and its preset's, and last the options."""
    options, settings = checked(options, declarations()), usual_settings()
    name = options.get("method", settings["method"])
    method = look_up(METHODS, "method", name)
    chosen = dict(method.defaults)
    if options.get("preset") == "paper":
        if method.paper is None:
            raise InputError(f"{name} has no paper preset; leave the preset out")
        chosen |= method.paper
    chosen |= options
    settings |= defaults(look_up(RULES, "rule", chosen.get("rule", settings["rule"])).Settings) | chosen
    if settings["student"] == "auto":
        conditional = settings["decoder_sees_expert"] or settings["decoder_sees_label"]
        settings["student"] = "conditional" if conditional else "autoencoder"
    if method.for_photos and settings["conditional"] and settings["network"] == "conv":
        settings[FOR_PHOTOS] = {name: value for name, value in method.for_photos.items() if name not in options}
    if settings["backbone"] == "auto" and (
        settings["preset"] == "paper" or settings["decoder_sees_label"] or not method.takes_backbone
    ):
        settings["backbone"] = "none"
    if settings["backbone"] == "none" and not method.parts.generative:
        raise InputError(f"{name} is nothing but a backbone's features; leave --backbone out, or name one")
    return Config.from_flat(settings)


def continued(saved: Mapping[str, Any], given: Mapping[str, Any], run: object) -> Config:
    """A run's settings with `given` on top, which may change only the adjustable ones."""
    settings, given = usual_settings() | dict(saved), checked(given, declarations())
    for name in {"features", "backbone"} & set(given):
        if NAMED.get(given[name], given[name]) in (settings[name], re.sub(r"\.[^@]*", "", settings[name])):
            del given[name]  # the run has added its weights' tag
    given = {name: value for name, value in given.items() if value != "auto"}  # the run has made that choice
    for name, value in given.items():
        if value != settings[name] and name not in adjustable(declarations()):
            raise InputError(
                f"{run} was made with {name} {settings[name]}, not {value}; leave the option out, or start a new run"
            )
    if settings["bits"] and given.get("bits", settings["bits"]) != settings["bits"]:
        log.warning("%s was made with bits %d, and now reads with %d", run, settings["bits"], given["bits"])
    return Config.from_flat(settings | given)
