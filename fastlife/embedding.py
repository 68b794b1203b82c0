"""A backbone's features of photos at its side, by the quickest means that the device has."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from fastlife.nn.backbones import Backbone
from fastlife.types import Array
from fastlife_export.preprocess import to_floats

BATCH = 2  # a few images at a time stay in the cache
_sessions: weakref.WeakKeyDictionary[Backbone, Any] = weakref.WeakKeyDictionary()


def _session(backbone: Backbone) -> Any:
    from fastlife.deploy.tracing import of_backbone
    from fastlife_export.runtime import session

    if backbone not in _sessions:
        _sessions[backbone] = session(of_backbone(backbone).SerializeToString(), threads=1)
    return _sessions[backbone]


def embed(backbone: Backbone, views: Array) -> Array:
    """From uint8 NHWC. On a CPU, ONNX Runtime runs a MobileNet about twice as fast as PyTorch does."""
    if not (backbone.traceable and backbone.mean.is_cpu):
        return backbone.embed(torch.from_numpy(views).permute(0, 3, 1, 2)).numpy(force=True)
    runner = _session(backbone)

    def run(start: int) -> Array:
        return runner.run(None, {"image": to_floats(views[start : start + BATCH])})[0]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the layers are too small to share among threads
        return np.concatenate(list(pool.map(run, range(0, len(views), BATCH))))
