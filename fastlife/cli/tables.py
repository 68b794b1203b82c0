"""A run's tasks and classes as lines of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastlife.cli.output import table
from fastlife.runs.summary import accuracy, explain, memorisation_notice

Row = Mapping[str, Any]


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def measured(share: float | None, count: int) -> str:
    return f"{percent(share)} of {count}" if count else ""


def task_table(tasks: Sequence[Row]) -> list[str]:
    header = ["task", "images", "held-out accuracy", "steps", "decision", "expert", "gap, dB", "why"]
    rows = [
        [
            task["name"] + (f" from image {task['start']}" if task.get("start") else ""),
            task["images"],
            measured(*accuracy(task.get("classes", []))),
            task["steps"],
            task["decision"],
            task["expert"],
            "{db:.1f} +-{error:.1f}".format(**task["memorisation"]) if "memorisation" in task else "",
            explain(task),
        ]
        for task in tasks
    ]
    columns = 3 if tasks and tasks[0]["expert"] is None else len(header)  # the others are about generators
    pruned = [
        f"expert {p['expert']} was " + ("removed" if p["into"] is None else f"merged into expert {p['into']}")
        for task in tasks
        for p in task.get("pruned", [])
    ]
    notices = list(filter(None, map(memorisation_notice, tasks)))
    return table(header[:columns], [row[:columns] for row in rows]) + pruned + notices


def _names(labels: Sequence[object]) -> str:
    return ", ".join(map(str, labels))


def found_classes(tasks: Sequence[Row]) -> list[str]:
    """What `learn` found in each task."""
    rows = [
        [
            task["name"],
            str(entry["label"]),
            entry["images"],
            "new" if entry["new"] else "",
            measured(*accuracy([entry])),
            _names(entry.get("close_to", [])),
        ]
        for task in tasks
        for entry in task.get("classes", [])
    ]
    return [*table(["task", "class", "images", "", "held-out accuracy", "close to"], rows), ""] if rows else []


def class_table(classes: Sequence[Row]) -> list[str]:
    rows = [
        [
            str(row["label"]),
            row["images"],
            measured(row["accuracy"], row["held_out"]),
            _names(row["close_to"]),
            _names(row["tasks"]),
        ]
        for row in classes
    ]
    return ["", *table(["class", "images", "accuracy when learnt", "close to", "tasks"], rows)] if rows else []


def results_by_class(result: Row) -> list[str]:
    if "classes" not in result:
        return []
    rows = [
        [name, own["count"], percent(own["recall"]), percent(own["precision"])]
        for name, own in result["classes"].items()
    ]
    confusions = [f"{c['count']} of {c['label']} taken for {c['predicted']}" for c in result["confusions"]]
    return ["", f"{result['name']}:", *table(["class", "count", "recall", "precision"], rows), *confusions]
