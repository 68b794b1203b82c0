"""A run's state in numbers and in words, without PyTorch."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastlife.runs.folder import RunFolder

GAP_LIMIT = 2.0  # dB


def explain(decision: Mapping[str, Any]) -> str:
    """Why a check or a task expanded or reused."""
    if decision["decision"] == "add":
        return "its features were added to the sums"
    scores, threshold, rule = decision["scores"], decision["threshold"], decision["rule"]
    if not scores:
        return "every task gets a new expert" if rule == "always" else "there was no other expert"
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


def memorisation_notice(task: Mapping[str, Any]) -> str | None:
    """What a task's extra updates cost, or that it was memorised. None where there is nothing to say."""
    if not (gap := task.get("memorisation")):
        return None
    high = gap["db"] > GAP_LIMIT if gap["extra_steps"] else gap["db"] - 2 * gap["error"] > GAP_LIMIT
    if not high and not gap["extra_steps"]:
        return None
    cause = f"after {gap['extra_steps']} updates more than the default, " if gap["extra_steps"] else ""
    verdict = f"within the limit of {GAP_LIMIT:g}"
    if high:
        verdict = f"above the limit of {GAP_LIMIT:g}: it is memorising them, so undo and learn with fewer --steps"
    return (
        f"{task['name']}: {cause}the student reconstructs the learnt images {gap['db']:.1f} dB better than held-out "
        f"ones (standard error {gap['error']:.1f}), which is {verdict}"
    )


def accuracy(entries: Iterable[Mapping[str, Any]]) -> tuple[float | None, int]:
    """Over some classes' held-out images, and their number."""
    entries = list(entries)
    count = sum(entry["held_out"] for entry in entries)
    return sum(entry["correct"] for entry in entries) / count if count else None, count


def classes(learner: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each label's images and tasks, its accuracy as measured when it was learnt, and the labels close to it."""
    entries: dict[str, list[dict[str, Any]]] = {str(label): [] for label in learner["labels"]}
    close: dict[str, list[Any]] = {name: [] for name in entries}
    for task in learner["tasks"]:
        for entry in task.get("classes", []):
            entries[str(entry["label"])].append(entry | {"task": task["name"]})
            for other in entry.get("close_to", []):
                close[str(entry["label"])].append(other)
                close[str(other)].append(entry["label"])
    recorded = {task["name"] for task in learner["tasks"] if task.get("classes")}
    for cluster in (cluster for memory in learner["memories"] for cluster in memory["clusters"]):
        if cluster["label"] in entries and recorded.isdisjoint(cluster["tasks"]):  # learnt in format 1 or 2
            for number, name in enumerate(cluster["tasks"]):
                images = 0 if number else cluster["images"]
                entries[cluster["label"]].append({"task": name, "images": images, "held_out": 0, "correct": 0})
    rows = []
    for label in learner["labels"]:
        own = entries[str(label)]
        measured, held_out = accuracy(own)
        row = {"label": label, "images": sum(entry["images"] for entry in own)}
        row["tasks"] = list(dict.fromkeys(entry["task"] for entry in own))
        rows.append(
            row | {"accuracy": measured, "held_out": held_out, "close_to": list(dict.fromkeys(close[str(label)]))}
        )
    return rows


def summary(folder: RunFolder) -> dict[str, Any]:
    manifest = folder.verified()[0]
    learner = manifest["current"]["learner"]
    return {
        "method": learner["config"]["method"],
        "experts": len(learner["memories"]),
        "tasks": [
            task | {"reason": explain(task), "accuracy": accuracy(task.get("classes", []))[0]}
            for task in learner["tasks"]
        ],
        "labels": learner["labels"],
        "classes": classes(learner),
        "parameters": learner["parameters"],
        "bytes": sum(file.stat().st_size for file in folder.path.glob("[!.]*") if file.is_file()),
        "unfinished": folder.unfinished(),
        "can_undo": manifest["previous"] is not None and folder.is_whole(manifest["previous"]),
        "format": manifest["format"],
        "config": learner["config"],
    }
