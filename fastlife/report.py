"""One self-contained HTML page about a state. It is made from replay, so it holds no real image."""

import base64
import io
from collections import Counter
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fastlife import sampling
from fastlife.pictures import grid
from fastlife.runs.summary import accuracy, classes, explain
from fastlife.snapshots import snapshot
from fastlife.state import State, evaluating

COLUMNS, MOST_CLASSES = 12, 24  # samples in a row; rows for one expert
LEGEND = 12  # experts; a longer legend would cover the chart


def _address(save: Callable[..., None]) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _chart(draw: Callable[[Axes, State], None], state: State) -> str:
    """Charts name tasks and experts by number, so no user's text is ever typeset."""
    figure = Figure(figsize=(6, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    draw(axes, state)
    axes.spines[["top", "right"]].set_visible(False)
    if 0 < len(axes.get_legend_handles_labels()[0]) <= LEGEND:
        figure.legend(loc="outside right upper", frameon=False)
    return _address(figure.savefig)


def _by_expert(axes: Axes, values: list[dict[int, float]]) -> None:
    for expert in sorted({expert for row in values for expert in row}):
        points = [(task + 1, row[expert]) for task, row in enumerate(values) if expert in row]
        axes.plot(*zip(*points, strict=True), "o-", color=f"C{expert % 10}", label=f"expert {expert}")
    axes.set(xlabel="task", xlim=(0.7, len(values) + 0.3))
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _scores(axes: Axes, state: State) -> None:
    axes.axhline(state.config.parts["threshold"], color="black", linestyle="--", label="threshold")
    _by_expert(axes, [dict(zip(task["experts"], task["scores"], strict=True)) for task in state.tasks])
    axes.set_ylabel("score of the new images")


def _replay_error(axes: Axes, state: State) -> None:
    _by_expert(axes, [{int(e): mse for e, mse in task.get("replay_mse", {}).items()} for task in state.tasks])
    axes.set_ylabel("student's MSE on replay")


def _encoded(state: State, count: int, expert: int, seed: int) -> Tensor:
    with evaluating():
        return state.student.encode(sampling.sample(state, count, expert, None, False, seed).to(state.device)).cpu()


def _latents(axes: Axes, state: State) -> None:
    count = max(20, 1500 // len(state.memories.ids))
    z = torch.cat([_encoded(state, count, expert, expert) for expert in state.memories.ids])
    z = torch.nn.functional.pad(z - z.mean(0), (0, 1))
    plane = z @ torch.linalg.svd(z, full_matrices=False).Vh[:2].T
    for expert, points in zip(state.memories.ids, plane.split(count), strict=True):
        axes.scatter(
            points[:, 0], points[:, 1], s=8, alpha=0.6, linewidths=0, color=f"C{expert % 10}", label=f"expert {expert}"
        )
    axes.set(xlabel="first principal component", ylabel="second")


def _time(axes: Axes, state: State) -> None:
    seconds = sum((Counter(task["seconds"]) for task in state.tasks), Counter[str]()).most_common()[::-1]
    axes.bar_label(axes.barh(*zip(*seconds, strict=True)), fmt="%.1f", padding=3)
    axes.set_xlabel("seconds")


def _samples(state: State, expert: int) -> dict[str, Any]:
    """A row for each of the expert's labels, or one for all its images."""
    memory, labels = state.memories[expert], sampling.drawable_labels(state, expert)
    sources = [True, False] if memory.is_expert else [False]
    rows = []
    for label in labels[:MOST_CLASSES] or [None]:  # type: ignore[list-item]
        images = [sampling.sample(state, COLUMNS // len(sources), expert, label, teacher, 0) for teacher in sources]
        rows.append({"label": label, "picture": _address(grid(torch.cat(images), COLUMNS).save)})
    return {"id": expert, "tasks": memory.contents.tasks, "rows": rows, "more": max(0, len(labels) - MOST_CLASSES)}


def _paths(state: State) -> str:
    ids = state.memories.ids
    starts = (ids * 4)[: min(8, max(4, len(ids)))]
    first, last = (
        torch.cat([_encoded(state, 1, expert, seed + row) for row, expert in enumerate(order)])
        for seed, order in [(0, starts), (99, starts[1:] + starts[:1])]
    )
    return _address(grid(sampling.interpolate(state, first, last, COLUMNS).flatten(0, 1), COLUMNS).save)


def render(state: State, title: str) -> str:
    state.require_learnt()
    description = snapshot(state).description
    values: dict[str, Any] = {"experts": [_samples(state, expert) for expert in state.memories.ids]}
    if state.parts.generative:
        values |= {draw.__name__[1:]: _chart(draw, state) for draw in (_scores, _replay_error, _latents, _time)}
        values |= {"paths": _paths(state), "generates": state.memory_kind.is_expert}
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        (resources.files("fastlife") / "report.html").read_text(encoding="utf-8")
    )
    return template.render(
        description | values, title=title, classes=classes(description), explain=explain, accuracy=accuracy
    )
