"""The methods, each a recipe over `fastlife.parts`, and the two ways to get a learner."""

import os
from typing import Any

from fastlife.config import configure, continued
from fastlife.methods.baselines import Rehearsal
from fastlife.methods.cgkd import Cgkd
from fastlife.methods.cycle_cvae import CycleCvae
from fastlife.methods.dts import Dts
from fastlife.methods.gmm import Gmm
from fastlife.methods.learner import Learner
from fastlife.methods.lgaa import Lgaa
from fastlife.parts.features import OWN_MODULE, Extractor
from fastlife.runs import RunFolder

METHODS: dict[str, type[Learner]] = {
    "dts": Dts,
    "cgkd": Cgkd,
    "gmm": Gmm,
    "lgaa": Lgaa,
    "cycle-cvae": CycleCvae,
    "finetune": Dts,  # with experts that generate nothing
    "lts": Dts,  # with one expert
    "reservoir": Rehearsal,
    "joint": Rehearsal,
}


def create(method: str = "dts", *, device: str = "auto", backend: str = "auto", **settings: Any) -> Learner:
    """A new learner. `settings` are those of docs/settings.md; `features` may also be your own module."""
    own = None if isinstance(settings.get("features", ""), str) else settings["features"]
    config = configure(method=method, **settings | ({} if own is None else {"features": OWN_MODULE}))
    return METHODS[config.method](config, device, backend, own)


def load(
    run: str | os.PathLike[str],
    *,
    device: str = "auto",
    backend: str = "auto",
    features: Extractor | None = None,
    **settings: Any,
) -> Learner:
    """The learner in a run folder, as of its last finished task. `settings` may change the adjustable ones."""
    description, tensors, origin = RunFolder(run).read()
    config = continued(description["config"], settings, run)
    learner = METHODS[config.method](config, device, backend, features)
    learner.restore(description, tensors)
    learner.origins.add(origin)
    return learner
