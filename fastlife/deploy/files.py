"""Exporting a student: writing its two files, verifying them, and only then putting them in place."""

import copy
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from fastlife import inference, sampling
from fastlife.deploy.layers import array
from fastlife.deploy.tracing import to_onnx
from fastlife.errors import InputError, writing
from fastlife.nn import Network
from fastlife.state import State, evaluating
from fastlife.types import Array
from fastlife_export.metadata import pack
from fastlife_export.preprocess import DESCRIPTION
from fastlife_export.runtime import session

TOLERANCE = 1e-4  # absolute, or relative for values above 1
INT8_TOLERANCE = 0.05  # root mean square on pixels; far above what quantisation should cost
CALIBRATION_IMAGES = 512


class Deployed(nn.Module):
    """What student.onnx computes: a copy on the CPU, in plain PyTorch."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.student, self.novelty = copy.deepcopy(state.student), inference.novelty(state)
        for network in self.cpu().eval().modules():
            if isinstance(network, Network):
                network.backend = "reference"

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        latent = self.student.encode(image)
        outputs = {"latent": latent, "reconstruction": self.student.decoder(latent), "score": self.novelty(image)}
        return outputs if self.student.classifier is None else outputs | {"logits": self.student.classifier(image)}


class Decoder(nn.Module):
    """What decoder.onnx computes."""

    def __init__(self, decoder: Network) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, latent: Tensor) -> dict[str, Tensor]:
        return {"image": self.decoder(latent)}


def _prior(state: State) -> dict[str, Any]:
    prior, table = state.student.prior, state.table()
    weights = prior.probabilities(sampling.weights_for(state, table), table)
    keep = weights > 0
    rows = table.rows(prior.cluster)[keep]
    labels = table.label[rows].tolist()
    substitutes = {
        str(state.labels[index]): sampling.weights_for(state, table, label=state.labels[index])[rows]
        .nonzero()[:, 0]
        .tolist()
        for index in sorted(set(range(len(state.labels))) - set(labels))
    }
    return {
        "substitutes": substitutes,
        "weight": [float(f"{w:.4g}") for w in (weights[keep] / weights.sum()).tolist()],
        "expert": table.expert[rows].tolist(),
        "label": [state.labels[index] if index >= 0 else None for index in labels],
        "mean": pack(array(prior.mean[keep])),
        "factor": pack(array(prior.factor[keep]), "i1"),
        "noise": pack(array(prior.noise[keep])),
    }


def _replayed(state: State, count: int) -> Tensor:
    replay = state.replay()
    source = replay.of(replay.table.weights())
    images = source(count).images if source else sampling.sample(state, count, None, None, False, None)
    return images.cpu().contiguous()


def _verify(name: str, model: onnx.ModelProto, inputs: Array, expected: dict[str, Array], int8: bool) -> float:
    """Returns the largest difference from PyTorch."""
    onnx.checker.check_model(model, full_check=True)
    runner, worst = session(model.SerializeToString()), 0.0
    for batch in (1, 3, 64):
        outputs = runner.run(list(expected), {model.graph.input[0].name: inputs[:batch]})
        for (key, wanted), found in zip(expected.items(), outputs, strict=True):
            gap = np.abs(found - wanted[:batch]) / max(1, np.abs(wanted).max())
            error = float(np.sqrt(np.square(gap).mean()) if int8 else gap.max())
            if found.shape != wanted[:batch].shape or not error <= (INT8_TOLERANCE if int8 else TOLERANCE):
                raise InputError(f"{key} of {name} is {error:.2g} away from PyTorch's, so nothing was written")
            worst = max(worst, float(gap.max()))
    return worst


def _measure(model: onnx.ModelProto, images: Array) -> tuple[dict[str, float], dict[str, Array]]:
    runner, times = session(model.SerializeToString()), []
    for _ in range(15):
        start = time.perf_counter()
        runner.run(None, {"image": images[:64]})
        times.append(1000 * (time.perf_counter() - start))
    outputs = dict(
        zip((output.name for output in runner.get_outputs()), runner.run(None, {"image": images}), strict=True)
    )
    mse = float(np.square(outputs["reconstruction"] - images).sum((1, 2, 3)).mean())
    return {"bytes": model.ByteSize(), "ms_for_64": float(np.median(times)), "mse": mse}, outputs


def _is_export(file: Path) -> bool:
    try:
        model = onnx.load(file, load_external_data=False)
    except DecodeError:
        return False
    return {"preprocessing", "labels", "method"} <= {entry.key for entry in model.metadata_props}


def _require_free(out: Path) -> None:
    """An earlier export may be replaced, and nothing else."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; name a folder for the ONNX files")
    for file in (out / "student.onnx", out / "decoder.onnx"):
        if file.exists() and not _is_export(file):
            raise InputError(f"{file} exists and is not an export of fastlife; move it, or name another folder")


def export(state: State, out: str | os.PathLike[str], int8: bool = False) -> dict[str, Any]:
    """Writes student.onnx and decoder.onnx into the folder `out`. Returns what it measured, on replayed images."""
    c, out = state.config, Path(out).expanduser()
    _require_free(out)
    deployed = Deployed(state)
    shared = {
        "preprocessing": {"size": c.size, "channels": c.channels} | DESCRIPTION,
        "labels": state.labels,
        "method": c.method,
    }
    with evaluating(), state.seeded("export"):
        held_out = _replayed(state, 256 if int8 else 64)
        outputs = deployed(held_out)
        calibration = _replayed(state, CALIBRATION_IMAGES) if int8 else held_out
        latents = deployed.student.encode(calibration)
        models = {
            "student.onnx": to_onnx(deployed, "image", held_out[:2], shared),
            "decoder.onnx": to_onnx(
                Decoder(deployed.student.decoder), "latent", latents[:2], shared | {"prior": _prior(state)}
            ),
        }
        compact = to_onnx(deployed, "image", held_out[:2], shared, compact=True) if int8 else None
    images, expected = array(held_out), {name: array(value) for name, value in outputs.items()}
    checks = {
        "student.onnx": (images, expected),
        "decoder.onnx": (expected["latent"], {"image": expected["reconstruction"]}),
    }
    result: dict[str, Any] = {"folder": str(out), "files": list(models)}
    result["difference"] = max(_verify(name, model, *checks[name], False) for name, model in models.items())
    result["float32"], _ = _measure(models["student.onnx"], images)
    if compact:
        from fastlife.deploy.quantise import quantised

        models["student.onnx"] = quantised(compact, array(calibration))
        models["decoder.onnx"] = quantised(models["decoder.onnx"], array(latents))
        for name, model in models.items():
            _verify(name, model, *checks[name], True)
        result["int8"], found = _measure(models["student.onnx"], images)
        if "logits" in found:
            result["int8"]["same_labels"] = float((found["logits"].argmax(1) == expected["logits"].argmax(1)).mean())

    out.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out, prefix=".export") as staging:
        for name, model in models.items():
            onnx.save(model, Path(staging, name))
        for name in models:
            Path(staging, name).replace(out / name)
    return result
