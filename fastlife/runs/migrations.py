"""Runs of earlier formats, read as today's. Their tensor files never change."""

from collections.abc import Mapping
from typing import Any

# The settings that format 2 added, with the values that describe a run of format 1.
ADDED: dict[str, Any] = {"classifier": "reader", "classifier_effort": 1.0, "smoothing": 0.0}


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format"] < 2:
        for state in filter(None, (manifest["current"], manifest["previous"])):
            state["learner"]["config"] |= ADDED
    return manifest


def former_defaults(preset: str) -> dict[str, Any]:
    """The settings that a new run got in format 1, where it now gets others."""
    return ADDED | {"distil": 0.5} if preset == "default" else ADDED


def spelt(config: Mapping[str, Any]) -> str:
    """The settings as an unfinished command's hash has them, which is the same before and after a migration."""
    named = (f"{name}={value!r}" for name, value in config.items() if (name, value) not in ADDED.items())
    return f"Config({', '.join(named)})"
