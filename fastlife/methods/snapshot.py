"""Methods with no teacher, whose one decoder replays from a snapshot of itself (thesis section 3.3.4)."""

from typing import Any

from torch import Tensor

from fastlife.methods.dts import Dts
from fastlife.methods.learner import PRIOR_IMAGES
from fastlife.ops import ExpertBank
from fastlife.parts.batches import Draw, Replay


class SelfReplaying(Dts):
    generates = True

    def replay(self, weights: Tensor) -> Replay | None:
        if not weights.any():
            return None
        student, table = self.student, self.teacher.table()

        def inputs(count: int, modes: Tensor) -> Tensor:
            return student.conditioned(student.noise(count), table.expert[modes], table.label[modes])

        return Replay(ExpertBank([student.decoder], self.backend), 0 * table.expert, weights, inputs)

    def remembered(self, expert: int, real: Draw | None) -> Any:
        """The decoder is trained on the standard prior, so that is the one to sample."""
        replay, error = self.replay(self.teacher.weights([expert])), super().remembered(expert, real)[2]
        assert replay is not None
        with self.using():
            modes = replay.modes(4 * PRIOR_IMAGES)
            return replay.inputs(len(modes), modes).cpu(), modes.cpu(), error
