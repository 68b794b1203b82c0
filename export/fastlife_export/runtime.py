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
from .metadata import unpack
from .preprocess import Array

File = str | os.PathLike[str]
BATCH = 256


def session(model: bytes | Path, providers: Sequence[Any] = ("CPUExecutionProvider",), threads: int = 0) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to others
    return onnxruntime.InferenceSession(model, options, providers)


def _metadata(model: Any, key: str) -> Any:
    return json.loads(model.get_modelmeta().custom_metadata_map[key])


class Runtime:
    """`images` is a picture of any kind, a list of them, a folder or an array. Results are NumPy arrays."""

    def __init__(self, folder: File, providers: Sequence[Any] = ("CPUExecutionProvider",), threads: int = 0) -> None:
        self._folder, self._options = Path(folder), (providers, threads)
        self._student = self._open("student.onnx")
        self.preprocessing, self.labels = (_metadata(self._student, key) for key in ("preprocessing", "labels"))
        self._format = Format(
            self.preprocessing["size"], self.preprocessing["channels"], self.preprocessing.get("bits")
        )

    def _open(self, name: str) -> Any:
        if not (self._folder / name).is_file():
            raise InputError(f"{self._folder} has no {name}; give the folder that fastlife export wrote")
        return session(self._folder / name, *self._options)

    @cached_property
    def _decoder(self) -> Any:
        return self._open("decoder.onnx")

    def _batches(self, images: Any) -> Iterator[Array]:
        for batch in read_all(images, self._format):
            pixels = np.ascontiguousarray(batch.pixels.transpose(0, 3, 1, 2))
            yield pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels

    def run(self, images: Any) -> dict[str, Array]:
        """Every output by name: latent, reconstruction, score and, with labels, logits."""
        names = [output.name for output in self._student.get_outputs()]
        results = [self._student.run(names, {"image": batch}) for batch in self._batches(images)]
        return {name: np.concatenate(parts) for name, parts in zip(names, zip(*results, strict=True), strict=True)}

    def encode(self, images: Any) -> Array:
        return self.run(images)["latent"]

    def reconstruct(self, images: Any) -> Array:
        return self.run(images)["reconstruction"]

    def score(self, images: Any) -> Array:
        return self.run(images)["score"]

    def predict(self, images: Any) -> list[int | str]:
        if not self.labels:
            raise InputError("this student has learnt no labels; learn with labels, and export again")
        return [self.labels[index] for index in self.run(images)["logits"].argmax(1)]

    def decode(self, latent: Any) -> Array:
        latent, width = np.asarray(latent, np.float32), self._decoder.get_inputs()[0].shape[1]
        if latent.ndim != 2 or latent.shape[1] != width or not len(latent):
            raise InputError(f"the latents are {list(latent.shape)}; give [n, {width}], as encode returns them")
        parts = (latent[start : start + BATCH] for start in range(0, len(latent), BATCH))
        return np.concatenate([self._decoder.run(None, {"latent": part})[0] for part in parts])

    def sample(self, count: int = 64, label: int | str | None = None, seed: int | None = None) -> Array:
        """New images from the fitted prior."""
        prior, random = _metadata(self._decoder, "prior"), np.random.default_rng(seed)
        wanted = np.array([label is None or (own is not None and str(label) == str(own)) for own in prior["label"]])
        wanted[prior.get("substitutes", {}).get(str(label), []) if label is not None else []] = True
        weights = np.array(prior["weight"]) * wanted
        if not weights.any():
            raise InputError(f"the label {label!r} has not been learnt, or was withheld")
        chosen = random.choice(len(weights), count, p=weights / weights.sum())
        mean, factor, noise = (unpack(prior[key])[chosen] for key in ("mean", "factor", "noise"))
        spread = (factor @ random.standard_normal((count, factor.shape[2], 1)))[..., 0]
        return self.decode(mean + spread + noise * random.standard_normal(mean.shape))
