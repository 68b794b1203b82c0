"""Runs of earlier formats, read as today's. Their tensor files never change."""

from typing import Any

Json = dict[str, Any]


def migrated(manifest: Json) -> Json:
    learners = [state["learner"] for state in (manifest["current"], manifest["previous"]) if state]
    if manifest["format"] < 2:
        for learner in learners:
            learner["config"] |= {"classifier": "reader", "classifier_effort": 1.0, "smoothing": 0.0}
    if manifest["format"] < 3:
        for learner in learners:
            learner["sources"] = {}
        if manifest["pending"]:  # its checkpoint is of training that could memorise, so that task starts again
            manifest["pending"] |= {"command": None, "progress": None}
    return manifest
