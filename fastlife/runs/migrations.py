"""Runs of earlier formats, read as today's. Their tensor files never change."""

from typing import Any

Json = dict[str, Any]


def _count_images(teacher: Json) -> None:
    """Each mode gets its part, by weight, of its domain's images."""
    for number, domain in enumerate(teacher["domains"]):
        modes = [mode for mode in teacher["modes"] if mode["domain"] == number]
        total = sum(mode["weight"] for mode in modes)
        for mode in modes:
            mode["images"] = round(domain["images"] * mode["weight"] / total)


def migrated(manifest: Json) -> Json:
    learners = [state["learner"] for state in (manifest["current"], manifest["previous"]) if state]
    if manifest["format"] < 2:
        for learner in learners:
            learner["config"] |= {"classifier": "reader", "classifier_effort": 1.0, "smoothing": 0.0}
    if manifest["format"] < 3:
        for learner in learners:
            learner["sources"] = {}
            learner["config"]["private"] = learner["config"]["preset"] != "paper"
            _count_images(learner["teacher"])
        if manifest["pending"]:  # its checkpoint is of training that could memorise, so that task starts again
            manifest["pending"] |= {"command": None, "progress": None}
    return manifest
