"""A run's state in numbers and in words, without PyTorch."""

from collections.abc import Mapping
from typing import Any

from fastlife.runs.folder import RunFolder


def explain(decision: Mapping[str, Any]) -> str:
    """Why a check or a task expanded or reused."""
    scores, threshold, rule = decision["scores"], decision["threshold"], decision["rule"]
    if not scores:
        return "every task gets a new expert" if rule == "always" else "the first expert"
    if rule == "never":
        return "one expert learns everything"
    if rule == "kiam":
        scores = scores[:-1]
        if not scores:
            return "there is no frozen expert to compare with"
    nearest = min(scores)
    side = "above" if nearest > threshold else "within"
    expert = decision["experts"][scores.index(nearest)]
    reason = f"expert {expert} is nearest at {nearest:.3g}, {side} the {rule} threshold of {threshold:g}"
    return reason + (", but pairs cannot be replayed" if side == "within" and decision["decision"] == "expand" else "")


def summary(folder: RunFolder) -> dict[str, Any]:
    manifest = folder.verified()[0]
    learner = manifest["current"]["learner"]
    return {
        "method": learner["config"]["method"],
        "experts": len(learner["teacher"]["experts"]),
        "tasks": [task | {"reason": explain(task)} for task in learner["tasks"]],
        "labels": learner["labels"],
        "parameters": learner["parameters"],
        "bytes": sum(file.stat().st_size for file in folder.path.glob("[!.]*") if file.is_file()),
        "unfinished": folder.unfinished(),
        "can_undo": manifest["previous"] is not None and folder.is_whole(manifest["previous"]),
        "format": manifest["format"],
        "config": learner["config"],
    }
