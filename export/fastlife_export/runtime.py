"""Running an exported student with onnxruntime, numpy and Pillow alone."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .batches import Format
from .errors import InputError
from .inputs import read_all
from .metadata import ROWS, unpack
from .preprocess import Array, to_floats

File = str | os.PathLike[str]
BATCH, BACKBONE_BATCH = 256, 8
STUDENT_OUTPUTS = ("latent", "reconstruction")
_ONE_ROW = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([1]))


def session(
    model: bytes | Path,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    threads: int = 0,
    without: str | None = None,
) -> Any:
    """`without` names a branch of the graph, which then reads only one image of each batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to others
    if without:
        options.add_initializer(ROWS[without], _ONE_ROW)
    return onnxruntime.InferenceSession(model, options, providers)


def _metadata(model: Any, key: str) -> Any:
    return json.loads(model.get_modelmeta().custom_metadata_map[key])


class Runtime:
    """`images` is a picture of any kind, a list of them, a folder or an array. Results are NumPy arrays."""

    def __init__(self, folder: File, providers: Sequence[Any] = ("CPUExecutionProvider",), threads: int = 0) -> None:
        self._folder, self._options = Path(folder), (providers, threads)
        self._student = self._open("student.onnx")
        self.preprocessing, self.labels = (_metadata(self._student, key) for key in ("preprocessing", "labels"))
        self.threshold = json.loads(self._student.get_modelmeta().custom_metadata_map.get("threshold", "null"))
        self.outputs = [output.name for output in self._student.get_outputs()]
        self._branches: dict[str, Any] = {}

    def _open(self, name: str, without: str | None = None) -> Any:
        if not (self._folder / name).is_file():
            raise InputError(f"{self._folder} has no {name}; give the folder that fastlife export wrote")
        return session(self._folder / name, *self._options, without)

    @cached_property
    def _decoder(self) -> Any:
        if "latent" not in self.outputs:
            raise InputError("this export only recognises images; export a run of method dts to draw them")
        return self._open("decoder.onnx")

    def _session_without(self, branch: str) -> Any:
        if not {"latent", "embedding"} <= set(self.outputs):  # there is only one
            return self._student
        if branch not in self._branches:
            self._branches[branch] = self._open("student.onnx", branch)
        return self._branches[branch]

    def _results(self, images: Any, names: Sequence[str]) -> Iterator[tuple[list[str], list[Array]]]:
        """Some of the outputs for some of the images, in the images' order."""
        settings = self.preprocessing
        side = settings.get("backbone_side")
        of_student = [name for name in names if side is None or name in STUDENT_OUTPUTS]
        of_backbone = [name for name in names if name not in of_student]
        form = Format(settings["size"], settings["channels"], settings.get("bits"), side if of_backbone else None)
        for batch in read_all(images, form):
            if of_student:
                yield of_student, self._session_without("backbone").run(of_student, {"image": to_floats(batch.pixels)})
            if batch.views is not None:
                for views in np.split(batch.views, range(BACKBONE_BATCH, len(batch), BACKBONE_BATCH)):
                    yield of_backbone, self._session_without("student").run(of_backbone, {"image": to_floats(views)})

    def run(self, images: Any, outputs: Sequence[str] | None = None) -> dict[str, Array]:
        """The outputs by name, or all of them. A backbone, or the student beside it, runs only if it is asked for."""
        names = self.outputs if outputs is None else list(outputs)
        for name in set(names) - set(self.outputs):
            raise InputError(f"this export has no output {name}; it has {', '.join(self.outputs)}")
        parts: dict[str, list[Array]] = {name: [] for name in names}
        for some, results in self._results(images, names):
            for name, values in zip(some, results, strict=True):
                parts[name].append(values)
        return {name: np.concatenate(values) for name, values in parts.items()}

    def _output(self, name: str, images: Any) -> Array:
        return self.run(images, [name])[name]

    def encode(self, images: Any) -> Array:
        return self._output("latent", images)

    def reconstruct(self, images: Any) -> Array:
        return self._output("reconstruction", images)

    def embed(self, images: Any) -> Array:
        return self._output("embedding", images)

    def score(self, images: Any) -> Array:
        """Above `threshold`, an image is unknown."""
        return self._output("score", images)

    def probabilities(self, images: Any) -> Array:
        """[n, labels], in the order of `labels`."""
        if not self.labels:
            raise InputError("this student has learnt no labels; learn with labels, and export again")
        logits = self._output("logits", images)
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def predict(self, images: Any) -> list[int | str]:
        return [self.labels[index] for index in self.probabilities(images).argmax(1)]

    def _decoded(self, latent: Array, output: str) -> Array:
        parts = (latent[start : start + BATCH].astype(np.float32) for start in range(0, len(latent), BATCH))
        return np.concatenate([self._decoder.run([output], {"latent": part})[0] for part in parts])

    def decode(self, latent: Any) -> Array:
        latent, width = np.asarray(latent, np.float32), self._decoder.get_inputs()[0].shape[1]
        if latent.ndim != 2 or latent.shape[1] != width or not len(latent):
            raise InputError(f"the latents are {list(latent.shape)}; give [n, {width}], as encode returns them")
        return self._decoded(latent, "image")

    def sample(self, count: int = 64, label: int | str | None = None, seed: int | None = None) -> Array:
        """New images from the fitted prior."""
        if count < 1:
            raise InputError(f"cannot sample {count} images; ask for 1 or more")
        prior, random = _metadata(self._decoder, "prior"), np.random.default_rng(seed)
        wanted = np.array([label is None or (own is not None and str(label) == str(own)) for own in prior["label"]])
        wanted[prior.get("substitutes", {}).get(str(label), []) if label is not None else []] = True
        weights = np.array(prior["weight"]) * wanted
        if not weights.any():
            raise InputError(f"the label {label!r} has not been learnt, or was withheld")
        chosen = random.choice(len(weights), count, p=weights / weights.sum())
        means, factors, noises = (unpack(prior[key]) for key in ("mean", "factor", "noise"))
        latents = means[chosen] + noises[chosen] * random.standard_normal((count, means.shape[1]))
        for component in np.unique(chosen) if factors.size else ():
            rows = chosen == component
            latents[rows] += random.standard_normal((rows.sum(), factors.shape[2])) @ factors[component].T
        return self._decoded(latents, self._decoder.get_outputs()[-1].name)  # `sample`, where there is one
