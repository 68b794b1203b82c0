"""The three ways to get a learner: new, from a run folder, or from several others."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fastlife import snapshots
from fastlife.changes import merging
from fastlife.config import Config
from fastlife.devices import choose_device
from fastlife.errors import InputError, look_up
from fastlife.learner import Learner, Path
from fastlife.methods import METHODS
from fastlife.nn.backbones import OWN_MODULE
from fastlife.runs import RunFolder
from fastlife.settings import configure, continued
from fastlife.state import Environment, State
from fastlife.tasks import rebuilding
from fastlife.training.logs import Callback


def _state(config: Config, environment: Environment) -> State:
    return State(config, environment, look_up(METHODS, "method", config.method).parts)


def _own_module(settings: dict[str, Any], name: str) -> Any:
    """A setting's value, if it is the user's module. The run records only that there is one."""
    module = None if isinstance(settings.get(name, ""), str) else settings[name]
    if module is not None:
        settings[name] = OWN_MODULE
    return module


def _environment(
    device: str, backend: str, networks: Mapping[str, nn.Module] | None, settings: dict[str, Any]
) -> Environment:
    features, backbone = _own_module(settings, "features"), _own_module(settings, "backbone")
    if backbone is not None and not isinstance(backbone, nn.Module):
        raise InputError(f"the backbone is a {type(backbone).__name__}; give a name or a torch.nn.Module")
    return Environment(choose_device(device), backend, features, {} if networks is None else networks, backbone)


def create(
    method: str = "dts",
    *,
    device: str = "auto",
    backend: str = "auto",
    networks: Mapping[str, nn.Module] | None = None,
    skip_unreadable: bool = False,
    **settings: Any,
) -> Learner:
    """A new learner. `settings` are those of docs/settings.md; `features` and `backbone` may also be modules.

    `networks` gives your own modules by role: encoder, decoder, classifier, critic or generator.
    """
    environment = _environment(device, backend, networks, settings)
    state = _state(configure(method=method, **settings), environment)
    if state.config.backbone != "auto":
        state.use_backbone(state.config.backbone)
    return Learner(state, skip_unreadable)


def load(
    run: Path,
    *,
    device: str = "auto",
    backend: str = "auto",
    networks: Mapping[str, nn.Module] | None = None,
    skip_unreadable: bool = False,
    **settings: Any,
) -> Learner:
    """The learner in a run folder, as of its last finished task. `settings` may change the adjustable ones.

    Give your own `features`, `backbone` and `networks` again, if the run was made with any.
    """
    description, saved, origin = RunFolder(run).read()
    settings = {name: value for name, value in settings.items() if value is not None}
    environment = _environment(device, backend, networks, settings)
    learner = Learner(_state(continued(description["config"], settings, run), environment), skip_unreadable)
    snapshots.restore(learner.state, description, saved)
    learner.origins.add(origin)
    return learner


def merge(runs: Iterable[Learner | Path], *, steps: int | None = None, callbacks: Iterable[Callback] = ()) -> Learner:
    """A new learner that knows what all these learners, or run folders, know. They stay as they are."""
    states = [snapshots.copy_of(run.state) if isinstance(run, Learner) else load(run).state for run in runs]
    if len(states) < 2:
        raise InputError("give at least two runs to merge")
    merged = Learner(states[0])
    with merged.changing("merging", steps, callbacks) as trainer:
        for other in states[1:]:
            merging.require_mergeable(merged.state, other)
            merging.absorb(merged.state, other)
        if merged.state.parts.generative:
            rebuilding.rebuild_student(merged.state, steps, trainer)
    return merged
