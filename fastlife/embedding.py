"""A backbone's features of photos at its side, by the quickest means that the device has."""

import functools
import weakref
from typing import Any

import numpy as np
import torch

from fastlife.nn.backbones import Backbone
from fastlife.types import Array
from fastlife_export.preprocess import to_floats

BATCH = 8  # a few images at a time stay in the cache
_sessions: weakref.WeakKeyDictionary[Backbone, Any] = weakref.WeakKeyDictionary()


def _session(backbone: Backbone) -> Any:
    from fastlife.deploy.tracing import of_backbone
    from fastlife_export.runtime import session

    if backbone not in _sessions:
        _sessions[backbone] = session(of_backbone(backbone).SerializeToString(), threads=torch.get_num_threads())
    return _sessions[backbone]


def embed(backbone: Backbone, views: Array) -> Array:
    """From uint8 NHWC. On a CPU, ONNX Runtime runs a MobileNet about twice as fast as PyTorch does."""
    if not (backbone.traceable and backbone.mean.is_cpu):
        return backbone.embed(torch.from_numpy(views).permute(0, 3, 1, 2)).numpy(force=True)
    run = functools.partial(_session(backbone).run, None)
    return np.concatenate([run({"image": to_floats(views[i : i + BATCH])})[0] for i in range(0, len(views), BATCH)])
