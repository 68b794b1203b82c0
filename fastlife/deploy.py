"""Exporting a learner's student to ONNX. Nothing is put in place until ONNX Runtime has agreed with PyTorch."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from fastlife.errors import InputError, writing
from fastlife.methods.learner import Learner
from fastlife.ops.plain import NotPlain, plan
from fastlife_export import graph
from fastlife_export.metadata import pack
from fastlife_export.preprocess import DESCRIPTION, Array
from fastlife_export.runtime import session

TOLERANCE = 1e-4  # absolute, or relative for values above 1
INT8_TOLERANCE = 0.05  # root mean square on pixels; far above what quantisation should cost
CALIBRATION_IMAGES = 512


class Deployed(nn.Module):
    """What student.onnx computes."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.student, self.novelty = learner.student, learner.novelty()

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        latent = self.student.encode(image, "reference")
        outputs = {"latent": latent, "reconstruction": self.student.decoder(latent), "score": self.novelty(image)}
        return outputs if self.student.classifier is None else outputs | {"logits": self.student.classifier(image)}


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _layers(network: nn.Module | None, x: Tensor) -> list[graph.Layer]:
    try:
        stages = [] if network is None else plan(network, x).stages
    except NotPlain as reason:
        raise InputError(f"only networks of plain layers can be exported, and {reason}") from None
    layers = [graph.Layer(**vars(stage)) for stage in stages]
    for layer, stage in zip(layers, stages, strict=True):
        layer.weight = _array(stage.weight[0])
        layer.bias = _array(torch.zeros(stage.output[2]) if stage.bias is None else stage.bias[0])
    return layers


def _describe(learner: Learner, image: Tensor, latent: Tensor) -> graph.Student:
    c, student, novelty = learner.config, learner.student, learner.novelty()
    encoder = _layers(student.encoder, image)
    last = encoder[-1]  # the variances are not needed
    last.weight, last.bias, last.output = last.weight[: c.latent], last.bias[: c.latent], (1, 1, c.latent)
    head = _array(student.expert_head.weight), _array(student.expert_head.bias), _array(student.codes)
    return graph.Student(
        c.size,
        c.channels,
        encoder,
        _layers(student.decoder, latent),
        _layers(student.classifier, image),
        head if c.decoder_sees_expert else None,
        student.sees_label,
        (_array(novelty.mean), _array(novelty.whitening)),
    )


def _prior(learner: Learner) -> dict[str, Any]:
    prior, table = learner.student.prior, learner.teacher.table()
    weights = prior.probabilities(learner.sampling_weights(), learner.teacher.leaders())
    keep = weights > 0
    modes = prior.mode[keep]
    drawn = set(table.label[modes].tolist())
    substitutes = {
        str(label): (learner.sampling_weights(label=label)[modes.cpu()] > 0).nonzero()[:, 0].tolist()
        for index, label in enumerate(learner.labels)
        if index not in drawn
    }
    return {
        "substitutes": substitutes,
        "weight": [float(f"{w:.4g}") for w in (weights[keep] / weights.sum()).tolist()],
        "expert": table.expert[modes].tolist(),
        "label": [learner.labels[index] if index >= 0 else None for index in table.label[modes].tolist()],
        "mean": pack(_array(prior.mean[keep])),
        "factor": pack(_array(prior.factor[keep]), "i1"),
        "noise": pack(_array(prior.noise[keep])),
    }


def _replayed(learner: Learner, count: int) -> Tensor:
    replay = learner.replay(learner.teacher.weights())
    return (replay(count).images if replay else learner.sample(count).to(learner.device)).contiguous()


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


def export(learner: Learner, out: str | os.PathLike[str], int8: bool = False) -> dict[str, Any]:
    """Writes student.onnx and decoder.onnx into the folder `out`. Returns what it measured, on replayed images."""
    c, out = learner.config, Path(out).expanduser()
    _require_free(out)
    with learner.using(), learner.seeded("export"):
        held_out = _replayed(learner, 256 if int8 else 64)
        outputs = Deployed(learner)(held_out)
        student = _describe(learner, held_out, outputs["latent"])
        calibration = _replayed(learner, CALIBRATION_IMAGES) if int8 else held_out
        latents = _array(learner.student.encode(calibration, learner.backend))
    images, expected = _array(held_out), {name: _array(value) for name, value in outputs.items()}
    shared = {
        "preprocessing": {"size": c.size, "channels": c.channels} | DESCRIPTION,
        "labels": learner.labels,
        "method": c.method,
    }
    models = {
        "student.onnx": graph.student_model(student, shared),
        "decoder.onnx": graph.decoder_model(student, shared | {"prior": _prior(learner)}),
    }
    checks = {
        "student.onnx": (images, expected),
        "decoder.onnx": (expected["latent"], {"image": expected["reconstruction"]}),
    }
    result: dict[str, Any] = {"folder": str(out), "files": list(models)}
    result["difference"] = max(_verify(name, model, *checks[name], False) for name, model in models.items())
    result["float32"], _ = _measure(models["student.onnx"], images)
    if int8:
        from fastlife_export.quantise import quantised

        models["student.onnx"] = quantised(graph.student_model(student, shared, compact=True), _array(calibration))
        models["decoder.onnx"] = quantised(models["decoder.onnx"], latents)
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
