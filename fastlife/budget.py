"""How many updates fit into a given time."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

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
SLOWER_LATER = 1.12  # measured: the mean step of a long job, against the trial's


def steps_within(
    seconds: float, state: State, images: Images, learn: Callable[[State, Images, int, Callback], Record]
) -> int:
    """Times learn(a copy of the state, some of the images, steps, callback), and takes that trial off the budget.

    The result stays below the number of updates from which the student would memorise.
    """
    start, moments = time.perf_counter(), defaultdict(list)

    def note(event: Event) -> None:
        if event["event"] == "step":
            moments[event["job"]].append(time.perf_counter())

    record = learn(copy_of(state), images.sample(TRIAL_IMAGES), TRIAL_STEPS, note)
    trial = time.perf_counter() - start
    per_step = 1e-6 + record["seconds"].get(pools.TIMED_AS, 0) / TRIAL_STEPS  # more steps need larger pools
    for times in moments.values():
        warmed_up = times[len(times) // 3 :]
        if gaps := [later - earlier for earlier, later in itertools.pairwise(warmed_up)]:
            per_step += statistics.mean(gaps) * len(times) / TRIAL_STEPS
    settings = state.config.of(TrainingSettings)
    most = max(settings.steps_for(len(images)), STUDENT_VIEWS * len(images) // settings.student_batch)
    left = seconds - 2 * trial  # the task itself has the trial's overhead again
    steps = round(left / (SLOWER_LATER * per_step)) + TRIAL_STEPS
    return distributed.agreed(max(1, min(most, steps)))
