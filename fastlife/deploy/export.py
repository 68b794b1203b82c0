"""Exporting a state: building its files, verifying them, and only then putting them in place."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlife import inference, sampling
from fastlife.deploy import files, models, tracing
from fastlife.deploy.layers import array
from fastlife.deploy.synthetic import dead_leaves
from fastlife.errors import InputError
from fastlife.state import State, evaluating
from fastlife.types import Array
from fastlife_export.preprocess import DESCRIPTION
from fastlife_export.runtime import session

TOLERANCE = 1e-4  # absolute, or relative for values above 1
INT8_TOLERANCE = 0.05  # root mean square; far above what quantisation should cost
INT8_ANGLE = 0.05  # the same for embeddings, as 1 - their cosine. The small backbone's is about 0.03
CALIBRATION_IMAGES, BACKBONE_IMAGES, CHECKED_PICTURES = 512, 32, 4


@dataclass
class Candidate:
    """One file, before it has been verified."""

    build: Callable[[bool], onnx.ModelProto]  # from whether it is to be compact
    inputs: Array
    expected: dict[str, Array]
    calibration: Array
    head: Callable[[Tensor], dict[str, Tensor]] | None = None  # from a backbone's embedding to the outputs after it


def _candidate(module: Any, source: str, inputs: Tensor, calibration: Tensor, metadata: Mapping[str, Any]) -> Candidate:
    def build(compact: bool) -> onnx.ModelProto:
        if isinstance(module, models.WithBackbone):
            return module.to_onnx(inputs[:2], metadata, compact)
        return tracing.to_onnx(module, source, inputs[:2], metadata, compact)

    return Candidate(build, array(inputs), {name: array(y) for name, y in module(inputs).items()}, array(calibration))


def _replayed(state: State, count: int) -> Tensor:
    replay = state.replay()
    source = replay.of(replay.table.weights())
    images = source(count).images if source else sampling.sample(state, count, None, None, False, None)
    return images.cpu().contiguous()


def _stand_ins(state: State, count: int) -> Tensor:
    """For a backbone: synthetic pictures at its side and, where there is any, as much replay."""
    assert state.backbone is not None
    side, images = state.backbone.side, []
    if state.parts.generative:
        images.append(F.interpolate(_replayed(state, count), side, mode="bilinear").expand(-1, 3, -1, -1))
    return torch.cat([dead_leaves(count, side), *images])


def _candidates(state: State, int8: bool) -> dict[str, Candidate]:
    c = state.config
    preprocessing = {"size": c.size, "channels": c.channels, "bits": c.bits or None} | DESCRIPTION
    if state.backbone:
        preprocessing["backbone_side"] = state.backbone.side
    metadata: dict[str, Any] = {"preprocessing": preprocessing, "labels": state.labels, "method": c.method}
    metadata["threshold"] = inference.threshold(state)
    found = {}
    if state.backbone:
        checked = _stand_ins(state, CHECKED_PICTURES)
        calibration = _stand_ins(state, BACKBONE_IMAGES) if int8 else checked
        found["student.onnx"] = _candidate(models.WithBackbone(state), "image", checked, calibration, metadata)
        found["student.onnx"].head = state.head()
    if state.parts.generative:
        deployed, checked = models.Deployed(state), _replayed(state, 256 if int8 else 64)
        calibration = _replayed(state, CALIBRATION_IMAGES) if int8 else checked
        if not state.backbone:
            found["student.onnx"] = _candidate(deployed, "image", checked, calibration, metadata)
        latents = deployed.student.encode(checked), deployed.student.encode(calibration)
        found["decoder.onnx"] = _candidate(
            models.Decoder(state), "latent", *latents, metadata | {"prior": models.prior_of(state)}
        )
    return found


def _outputs(runner: Any, names: list[str], inputs: Array, batch: int) -> dict[str, Array]:
    source = runner.get_inputs()[0].name
    parts = [runner.run(names, {source: inputs[start : start + batch]}) for start in range(0, len(inputs), batch)]
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _verify(name: str, model: onnx.ModelProto, candidate: Candidate, int8: bool) -> float:
    """Returns the largest difference from PyTorch."""
    onnx.checker.check_model(model, full_check=True)
    runner, worst = session(model.SerializeToString()), 0.0
    for batch in (1, 3, 64):
        count = max(batch, 2 * CHECKED_PICTURES)
        outputs = _outputs(runner, list(candidate.expected), candidate.inputs[:count], batch)
        expected = {key: values[:count] for key, values in candidate.expected.items()}
        if int8 and candidate.head:  # it stays in float32, so it must follow the embedding that it was given
            expected |= {key: array(y) for key, y in candidate.head(torch.from_numpy(outputs["embedding"])).items()}
        for key, found in outputs.items():
            gap = np.abs(found - expected[key]) / max(1, np.abs(candidate.expected[key]).max())
            error = float(np.sqrt(np.square(gap).mean()) if int8 else gap.max())
            tolerance = INT8_TOLERANCE if int8 else TOLERANCE
            if int8 and key == "embedding":
                error, tolerance = float(1 - (found * expected[key]).sum(1).mean()), INT8_ANGLE
            if found.shape != expected[key].shape or not error <= tolerance:
                raise InputError(f"{key} of {name} is {error:.2g} away from PyTorch's, so nothing was written")
            worst = max(worst, float(gap.max()))
    return worst


def _measure(model: onnx.ModelProto, candidate: Candidate, int8: bool) -> dict[str, float]:
    """The size and speed of student.onnx, and its results on replay or else its backbone's agreement with PyTorch."""
    runner, images, times = session(model.SerializeToString()), candidate.inputs, []
    on_replay = "embedding" not in candidate.expected
    for _ in range(15 if on_replay else 3):
        start = time.perf_counter()
        runner.run(None, {"image": images[:64]})
        times.append(1000 * (time.perf_counter() - start) * 64 / len(images[:64]))
    result = {"bytes": model.ByteSize(), "ms_for_64": float(np.median(times))}
    if on_replay:
        outputs = dict(zip(candidate.expected, runner.run(list(candidate.expected), {"image": images}), strict=True))
        result["mse"] = float(np.square(outputs["reconstruction"] - images).sum((1, 2, 3)).mean())
        if int8 and "logits" in outputs:
            result["same_labels"] = float(
                (outputs["logits"].argmax(1) == candidate.expected["logits"].argmax(1)).mean()
            )
    else:
        (embedding,) = runner.run(["embedding"], {"image": images})
        result["cosine"] = float((embedding * candidate.expected["embedding"]).sum(1).mean())
    return result


def export(state: State, out: str | os.PathLike[str], int8: bool = False) -> dict[str, Any]:
    """Writes student.onnx and, if there is a decoder, decoder.onnx into the folder `out`. Returns what it measured."""
    out = Path(out).expanduser()
    files.require_free(out)
    state.require_learnt()
    with evaluating(), state.seeded("export"):
        candidates = _candidates(state, int8)
    with torch.no_grad(), tracing.remembering():  # torch.export fails under `full_precision`
        built = {name: candidate.build(False) for name, candidate in candidates.items()}
        compact = {name: candidate.build(True) for name, candidate in candidates.items() if int8}
    result: dict[str, Any] = {"folder": str(out), "files": list(built)}
    result["difference"] = max(_verify(name, model, candidates[name], False) for name, model in built.items())
    result["float32"] = _measure(built["student.onnx"], candidates["student.onnx"], False)
    if int8:
        from fastlife.deploy.quantise import quantised

        built = {name: quantised(model, candidates[name].calibration) for name, model in compact.items()}
        for name, model in built.items():
            _verify(name, model, candidates[name], True)
        result["int8"] = _measure(built["student.onnx"], candidates["student.onnx"], True)
    files.put_in_place(built, out)
    return result
