"""One task, or one chunk of a stream, while it is being learnt: its data, its shares and its optimisers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastlife.data.images import Images
from fastlife.methods.state import State
from fastlife.parts.batches import Batch, Draw, Real, mixture, split
from fastlife.parts.teacher import UNLABELLED
from fastlife.training.adam import Adam
from fastlife.training.graphs import Step
from fastlife.training.loop import Job


@dataclass
class Lesson:
    state: State
    expert: int
    images: Images | None  # None when experts are merged
    modes: Tensor  # [images]
    new: Tensor  # [modes] the weight of the real images
    old: Tensor  # [modes] the weight of what has to be replayed
    replay: Callable[[Tensor], Draw | None]
    optimisers: dict[str, Adam] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.table = self.state.teacher.table()
        self.labelled = self.table.label.cpu() != UNLABELLED
        self.real = None if self.images is None else Real(self.images.pixels, self.modes, self.state.device)
        self.progress = torch.zeros((), device=self.state.device)

    def real_among(self, wanted: Tensor) -> Draw | None:
        """The real images of some modes."""
        rows = wanted[self.modes].nonzero()[:, 0]
        if self.real is None or len(rows) in (0, len(self.modes)):
            return self.real if len(rows) else None
        return self.real.among(rows)

    def labels_in(self, weights: Tensor) -> Tensor:
        """[labels] whether each has any weight."""
        return torch.isin(torch.arange(len(self.state.labels)), self.table.label.cpu()[weights > 0])

    def new_share(self, floor: float, wanted: Tensor | bool = True) -> float:
        """The real images' part of the wanted modes' weight, and at least `floor`."""
        new, old = (float((weights * wanted).sum()) for weights in (self.new, self.old))
        return max(floor, new / (new + old))

    def mixture(
        self, count: int, wanted: Tensor | None = None, floor: float = 0.0, generated: bool = False, echo: float = 0.0
    ) -> tuple[Callable[[], Batch], int]:
        """Batches of real images, then replayed ones, of the wanted modes in proportion to their weights.

        The real ones get at least the share `floor`. With `generated`, replay stands in for them too.
        The share `echo` of the replayed ones comes from the echoes.
        Also returns their number.
        """
        wanted = torch.ones_like(self.labelled) if wanted is None else wanted
        real = self.replay(self.new * wanted) if generated else self.real_among(wanted)
        replay = self.replay(self.old * wanted)
        counts = split(count, 1.0 if replay is None else 0.0 if real is None else self.new_share(floor, wanted))
        echoes = self.state.teacher.echoes(self.old * wanted, self.state.backend) if echo and replay else None
        echoed, replayed = split(counts[1], echo if echoes else 0.0)
        return mixture([(real, counts[0]), (echoes, echoed), (replay, replayed)]), counts[0]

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
        self.optimisers[name] = adam = Adam(named, rate, betas, self.state.backend, beside)
        adam.restore(self.state.optimiser_states.get(name, {}))
        return adam

    def job(self, step: Step, effort: float = 1.0) -> Job:
        """Of the optimisers made since the last job."""
        optimisers, self.optimisers = self.optimisers, {}
        on_kernels = self.state.backend != "reference"  # the reference's replay asks the host for its groups
        return Job(step, optimisers, self.progress, on_kernels and (self.real is None or self.real.on_device), effort)
