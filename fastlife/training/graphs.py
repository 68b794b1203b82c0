"""A training step as a CUDA graph, with its independent parts on parallel streams."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from fastlife.ops.backends import record_fallbacks
from fastlife.training import distributed
from fastlife.training.objective import Losses

Step = Callable[[], Losses]
WARM_UP = 2  # steps run one kernel at a time, which compiles the kernels before the capture


@functools.cache
def _stream(device: torch.device, name: object) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def in_parallel(device: torch.device, *parts: Step) -> Losses:
    """Runs parts that share nothing that they write. On a GPU they overlap, as none of them fills it."""
    losses: Losses = {}
    if device.type != "cuda" or len(parts) == 1:
        for part in parts:
            losses |= part()
        return losses
    main, streams = torch.cuda.current_stream(device), [_stream(device, i) for i in range(len(parts))]
    for stream, part in zip(streams, parts, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            losses |= part()
    for stream in streams:
        main.wait_stream(stream)
    return losses


class Captured:
    """Calls `step` a few times, then replays a graph of it if those calls show that it can be captured.

    A captured step must not wait for the device. The kernels never do, but the reference's replay asks the host for
    its groups, and a network that is not plain may do anything. All ranks capture or none does, as NCCL requires.
    """

    def __init__(self, step: Step, device: torch.device, capturable: bool = True) -> None:
        self.step, self.device, self.capturable = step, device, capturable
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.losses: Losses = {}

    def __call__(self) -> Losses:
        self.calls += 1
        if self.calls <= WARM_UP:
            with self._on_side_stream(), record_fallbacks() as fallbacks:
                self.losses = self.step()
            self.capturable = self.capturable and not fallbacks
            return self.losses
        if self.calls == WARM_UP + 1 and all(distributed.gather(self.capturable)):
            self.graph = torch.cuda.CUDAGraph()
            with (
                self._on_side_stream() as stream,
                torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"),
            ):
                self.losses = self.step()
        if self.graph is None:
            return self.step()
        self.graph.replay()
        return self.losses

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[torch.cuda.Stream]:
        main, stream = torch.cuda.current_stream(self.device), _stream(self.device, "capture")
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            yield stream
        main.wait_stream(stream)

    def close(self) -> None:
        """Frees the graph now, though a traceback may still hold this object. NCCL cannot end while a graph lives."""
        if self.graph is not None:
            self.graph.reset()
            self.graph = None
