"""A training step as a CUDA graph, with its independent parts on parallel streams."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Losses = dict[str, Tensor]
Step = Callable[[], Losses]
WARM_UP = 2  # steps run one kernel at a time, which compiles the kernels before the capture


@functools.cache
def _stream(device: torch.device, name: object) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def in_parallel(device: torch.device, *parts: Step) -> Losses:
    """Runs parts that share nothing that they write. On a GPU they overlap, as none of them fills it."""
    losses: Losses = {}
    if device.type != "cuda":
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
    """Calls `step` a few times, then replays a graph of it. The step must not wait for the device."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self.device, self.calls = step, device, 0
        self.graph = torch.cuda.CUDAGraph()
        self.losses: Losses = {}

    def __call__(self) -> Losses:
        self.calls += 1
        if self.calls <= WARM_UP + 1:
            main, stream = torch.cuda.current_stream(self.device), _stream(self.device, "capture")
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                if self.calls <= WARM_UP:
                    self.losses = self.step()
                else:
                    with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                        self.losses = self.step()
            main.wait_stream(stream)
        if self.calls > WARM_UP:
            self.graph.replay()
        return self.losses
