"""How many updates fit into a given time, and how long each may take."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fastlife.data.images import Images
from fastlife.privacy.guard import STUDENT_VIEWS
from fastlife.replay import pools
from fastlife.snapshots import copy_of
from fastlife.state import State
from fastlife.training import distributed
from fastlife.training.logs import Callback, Event
from fastlife.training.settings import TrainingSettings
from fastlife.types import Record

TRIAL_STEPS, TRIAL_IMAGES = 12, 2048


class Budget(NamedTuple):
    steps: int
    seconds_per_step: dict[str, float]  # by the job's name


def fit_into(
    seconds: float, state: State, images: Images, learn: Callable[[State, Images, int, Callback], Record]
) -> Budget:
    """Times learn(a copy of the state, some of the images, steps, callback), and takes that trial off the time.

    The steps stay below the number from which the student would memorise.
    """
    start, moments = time.perf_counter(), defaultdict(list)

    def note(event: Event) -> None:
        if event["event"] == "step":
            moments[event["job"]].append(time.perf_counter())

    record = learn(copy_of(state), images.sample(TRIAL_IMAGES), TRIAL_STEPS, note)
    trial = time.perf_counter() - start
    measured = {job: _mean_gap(times) for job, times in moments.items() if len(times) > 1}
    per_step = sum(gap * len(moments[job]) / TRIAL_STEPS for job, gap in measured.items())
    per_step += 1e-6 + record["seconds"].get(pools.TIMED_AS, 0) / TRIAL_STEPS  # more steps need larger pools
    settings = state.config.of(TrainingSettings)
    most = max(settings.steps_for(len(images)), STUDENT_VIEWS * len(images) // settings.student_batch)
    left = seconds - 2 * trial  # the task itself has the trial's overhead again
    fitting = round(left / per_step) + TRIAL_STEPS
    steps = max(1, min(most, fitting))
    slack = max(1, fitting / steps)
    return distributed.agreed(Budget(steps, {job: slack * gap for job, gap in measured.items()}))


def _mean_gap(times: list[float]) -> float:
    warmed_up = times[len(times) // 3 :]
    return statistics.mean(later - earlier for earlier, later in itertools.pairwise(warmed_up))
