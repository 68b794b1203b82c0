"""Commands that say what is in a run, or take it back to an earlier state."""

import fastlife
from fastlife.cli import options
from fastlife.cli.output import answer, table
from fastlife.cli.tables import class_table, task_table
from fastlife.runs import RunFolder, recovery
from fastlife.runs.summary import explain, summary


def check(
    run: options.Run,
    source: options.Source,
    bits: options.Bits = None,
    skip_unreadable: options.SkipUnreadable = False,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    as_json: options.Json = False,
) -> None:
    """Say whether SOURCE would get a new expert, and why. Changes nothing."""
    decision = fastlife.load(run, device=device, backend=backend, bits=bits, skip_unreadable=skip_unreadable).check(
        source
    )
    scores = table(["expert", "score"], zip(decision["experts"], decision["scores"], strict=True))
    answer({**decision, "reason": explain(decision)}, as_json, f"{decision['decision']}: {explain(decision)}", *scores)


def status(run: options.Run, as_json: options.Json = False) -> None:
    """Show the experts, the tasks with their decisions, the classes, and the sizes."""
    s = summary(RunFolder(run))
    c, parameters = s["config"], s["parameters"]
    drawn = f", drawing {c['size']}x{c['size']}x{c['channels']} images" if s["experts"] else ""
    lines = [
        f"{s['method']} ({c['preset']} preset){drawn}",
        f"backbone: {c['backbone']}",
        f"experts: {s['experts']}; labels: {len(s['labels'])}; {s['bytes'] / 1e6:.1f} MB on disk",
        "parameters: " + ", ".join(f"{name} {count:,}" for name, count in parameters.items()),
        "",
        *task_table(s["tasks"]),
        *class_table(s["classes"]),
    ]
    if s["unfinished"]:
        lines.append(f"{s['unfinished']} is not finished; if it was stopped, the same learn command resumes it")
    answer(s, as_json, *lines)


def undo(run: options.Run, as_json: options.Json = False) -> None:
    """Drop an unfinished task, or else take back the last one.

    A run keeps one earlier state, so this works once after each task.
    """
    with RunFolder(run).locked() as folder:
        names = folder.undo()
    answer({"undone": names}, as_json, f"took back {', '.join(dict.fromkeys(names))}")


def recover(run: options.Run, as_json: options.Json = False) -> None:
    """Mend a run whose run.json or newest state is damaged, from the states that are whole. Deletes no state."""
    aside = recovery.recover(RunFolder(run))
    tasks = summary(RunFolder(run))["tasks"]
    lines = [f"recovered {run} with these tasks:", *task_table(tasks), *(f"set aside {name}" for name in aside)]
    answer({"tasks": tasks, "set_aside": aside}, as_json, *lines)
