"""One self-contained HTML page about a learner. It is made from replay, so it holds no real image."""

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

from fastlife.evaluation.pictures import grid
from fastlife.learner import Learner
from fastlife.runs.summary import explain
from fastlife.snapshots import parameter_counts

COLUMNS = 12
LEGEND = 12  # experts; a longer legend would cover the chart


def _address(save: Callable[..., None]) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _chart(draw: Callable[[Axes, Learner], None], learner: Learner) -> str:
    """Charts name tasks and experts by number, so no user's text is ever typeset."""
    figure = Figure(figsize=(6, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    draw(axes, learner)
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


def _scores(axes: Axes, learner: Learner) -> None:
    axes.axhline(learner.config.parts["threshold"], color="black", linestyle="--", label="threshold")
    _by_expert(axes, [dict(zip(task["experts"], task["scores"], strict=True)) for task in learner.tasks])
    axes.set_ylabel("score of the new images")


def _replay_error(axes: Axes, learner: Learner) -> None:
    _by_expert(axes, [{int(e): mse for e, mse in task.get("replay_mse", {}).items()} for task in learner.tasks])
    axes.set_ylabel("student's MSE on replay")


def _latents(axes: Axes, learner: Learner) -> None:
    count = max(20, 1500 // len(learner.experts))
    z = torch.cat([learner.encode(learner.sample(count, expert, seed=expert)) for expert in learner.experts])
    z = torch.nn.functional.pad(z - z.mean(0), (0, 1))
    plane = z @ torch.linalg.svd(z, full_matrices=False).Vh[:2].T
    for expert, points in zip(learner.experts, plane.split(count), strict=True):
        axes.scatter(
            points[:, 0], points[:, 1], s=8, alpha=0.6, linewidths=0, color=f"C{expert % 10}", label=f"expert {expert}"
        )
    axes.set(xlabel="first principal component", ylabel="second")


def _time(axes: Axes, learner: Learner) -> None:
    seconds = sum((Counter(task["seconds"]) for task in learner.tasks), Counter[str]()).most_common()[::-1]
    axes.bar_label(axes.barh(*zip(*seconds, strict=True)), fmt="%.1f", padding=3)
    axes.set_xlabel("seconds")


def render(learner: Learner, title: str) -> str:
    learner.state.require_learnt()
    ids, experts = learner.experts, []
    for expert in ids:
        rows = (
            [learner.sample(COLUMNS, expert, teacher=True, seed=0)] if learner.state.memories[expert].sampler() else []
        )
        picture = grid(torch.cat([*rows, learner.sample(COLUMNS, expert, seed=0)]), COLUMNS)
        tasks = learner.state.memories[expert].contents.tasks
        experts.append({"id": expert, "tasks": tasks, "picture": _address(picture.save)})
    starts = (ids * 4)[: min(8, max(4, len(ids)))]
    ends = [
        torch.cat([learner.sample(1, e, seed=seed + i) for i, e in enumerate(order)])
        for seed, order in [(0, starts), (99, starts[1:] + starts[:1])]
    ]
    values: dict[str, Any] = {
        draw.__name__[1:]: _chart(draw, learner) for draw in (_scores, _replay_error, _latents, _time)
    }
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        (resources.files("fastlife.evaluation") / "report.html").read_text(encoding="utf-8")
    )
    return template.render(
        values,
        title=title,
        config=learner.config.flat(),
        labels=learner.labels,
        experts=experts,
        explain=explain,
        tasks=learner.tasks,
        generates=learner.state.memories[ids[0]].sampler() is not None,
        parameters=parameter_counts(learner.state)["student"],
        paths=_address(grid(learner.interpolate(ends[0], ends[1], COLUMNS).flatten(0, 1), COLUMNS).save),
    )
