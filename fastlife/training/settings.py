"""How long and how hard a task is trained."""

import math
from dataclasses import dataclass

from fastlife.config import number


@dataclass(frozen=True)
class TrainingSettings:
    epochs: float = number(10.0, 0.001, 10_000, adjustable=True)
    min_steps: int = number(1000, 1, 10**7, adjustable=True)
    max_steps: int = number(2500, 1, 10**7, adjustable=True)
    batch: int = number(64, 2, 4096)
    student_batch: int = number(128, 2, 4096)
    learning_rate: float = number(2e-3, 1e-8, 1e6, adjustable=True)  # of the student and the classifiers
    schedule: bool = True  # warm-up, decay and weight averaging
    bfloat16: bool = True  # on a GPU
    min_new_share: float = number(0.5, 0, 1)

    def steps_for(self, images: int, pace: float = 1.0) -> int:
        by_epochs = math.ceil(self.epochs * images / self.batch)
        return max(math.ceil(pace * self.min_steps), min(self.max_steps, by_epochs))
