"""One task, or one chunk of a stream, while it is being learnt: its data, its shares and its optimisers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastlife.data.images import Images
from fastlife.methods.state import State
from fastlife.parts.batches import Batch, Draw, Real, mixture, split
from fastlife.parts.privacy import Shown, rare_floor
from fastlife.training.adam import Adam
from fastlife.training.graphs import Step
from fastlife.training.loop import Job


@dataclass
class Data:
    """A task's images as each kind of network draws them. Only classifiers draw every one as it is."""

    images: Images
    shown: Shown
    for_generators: Real
    for_student: Real
    for_classifiers: Real


@dataclass
class Lesson:
    state: State
    expert: int
    data: Data | None  # None when experts are merged
    new: Tensor  # [modes] the weight of the task's images
    old: Tensor  # [modes] the weight of what has to be replayed
    replay: Callable[[Tensor], Draw | None]
    recall: Callable[[Tensor], Draw | None]  # replay for classifiers, which covers the rare modes too
    steps: int
    usual_steps: int  # if the user had not asked for a number
    floor: float = 0.0  # the least share of the task's images in a batch of the student or a classifier
    pace: float = 1.0  # scales every learning rate
    student_pace: float = 1.0  # scales the student's once more
    optimisers: dict[str, Adam] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.table = self.state.teacher.table()
        self.labelled, self.rare = self.table.label.cpu() >= 0, self.table.rare.cpu()
        self.progress = torch.zeros((), device=self.state.device)

    def labels_in(self, weights: Tensor) -> Tensor:
        """[labels] whether each has any weight."""
        return torch.isin(torch.arange(len(self.state.labels)), self.table.label.cpu()[weights > 0])

    def new_share(self, floor: float, wanted: Tensor | bool = True) -> float:
        """The task's part of the wanted modes' weight, and at least `floor`."""
        return _share(self.new * wanted * ~self.rare, self.old * wanted * ~self.rare, floor)

    def mixture(
        self, real: Real | None, count: int, wanted: Tensor | None = None, floor: float = 0.0, echo: float = 0.0
    ) -> tuple[Callable[[], Batch], int]:
        """Batches of `real` images, then replayed ones, of the wanted modes in proportion to their weights.

        The real ones get at least the share `floor`. The share `echo` of the replayed ones comes from the echoes.
        Also returns the number of real ones.
        """
        wanted = ~self.rare if wanted is None else wanted & ~self.rare
        real, replay = real and real.among(wanted), self.replay(self.old * wanted)
        counts = split(count, 1.0 if not replay else 0.0 if not real else self.new_share(floor, wanted))
        echoes = self.state.teacher.echoes(self.old * wanted, self.state.backend) if echo and replay else None
        echoed, replayed = split(counts[1], echo if echoes else 0.0)
        return mixture([(real, counts[0]), (echoes, echoed), (replay, replayed)]), counts[0]

    def examples(self, count: int, wanted: Tensor, generated: bool = False) -> tuple[Callable[[], Batch], int]:
        """The same for a classifier, with the rare labels raised. With `generated`, replay stands in for the task's
        images wherever it can."""
        new, old = self.new * (wanted & self.labelled), self.old * (wanted & self.labelled)
        label = self.table.label.cpu().clamp(min=0)
        totals = torch.zeros(len(self.state.labels), dtype=new.dtype).index_add_(0, label, new + old)
        raised = torch.where(totals > 0, rare_floor(totals) / totals, 0).clamp(min=1)[label]
        new, old = new * raised, old * raised

        replaced = new * ~self.rare if generated else 0 * new
        real = self.data.for_classifiers.among(new > replaced) if self.data else None
        stand_in, replay = self.replay(replaced), self.recall(old)
        counts = split(count, 1.0 if not replay else 0.0 if not new.any() else _share(new, old, self.floor))
        as_they_are, standing_in = split(counts[0], _share(new - replaced, replaced) if stand_in else 1.0)
        return mixture([(real, as_they_are), (stand_in, standing_in), (replay, counts[1])]), counts[0]

    def optimise(
        self,
        name: str,
        modules: Iterable[nn.Module | None],
        rate: float,
        betas: tuple[float, float],
        beside: Adam | None = None,
    ) -> Adam:
        """An optimiser for the coming job. It goes on from where the last one of this name stopped."""
        wanted = {p for module in modules if module is not None for p in module.parameters() if p.requires_grad}
        named = {key: p for key, p in self.state.modules.named_parameters() if p in wanted}
        self.optimisers[name] = adam = Adam(named, rate * self.pace, betas, self.state.backend, beside)
        adam.restore(self.state.optimiser_states.get(name, {}))
        return adam

    def job(self, step: Step, effort: float = 1.0) -> Job:
        """Of the optimisers made since the last job."""
        optimisers, self.optimisers = self.optimisers, {}
        on_kernels = self.state.backend != "reference"  # the reference's replay asks the host for its groups
        on_device = self.data is None or self.data.for_student.pixels.on_device
        return Job(step, optimisers, self.progress, on_kernels and on_device, effort)


def _share(part: Tensor, rest: Tensor, floor: float = 0.0) -> float:
    return max(floor, float(part.sum() / (part.sum() + rest.sum())))
