"""What the two ONNX files compute, in PyTorch and as graphs."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlife import inference, sampling
from fastlife.deploy import tracing
from fastlife.deploy.graph import Graph
from fastlife.deploy.layers import array
from fastlife.nn import Network, backbones
from fastlife.state import State
from fastlife.students.sharpening import sharpening_for
from fastlife_export.metadata import ROWS, pack

LUMA = [[[[0.299]], [[0.587]], [[0.114]]]]  # ITU-R 601, as a 1x1 convolution


def _plain_copy(module: Any) -> Any:
    """On the CPU, in PyTorch's own operations."""
    module = copy.deepcopy(module).cpu().eval()
    for network in module.modules():
        if isinstance(network, Network):
            network.backend = "reference"
    return module


class Deployed(nn.Module):
    """The student's outputs. Beside a backbone, it leaves the labels and the score to that."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.student = _plain_copy(state.student)
        self.novelty = None if state.backbone else inference.novelty(state).cpu().float()

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        latent = self.student.encode(image)
        outputs = {"latent": latent, "reconstruction": self.student.decoder(latent)}
        if self.novelty is not None:
            outputs["score"] = self.novelty(image)
            if self.student.classifier is not None:
                outputs["logits"] = self.student.classifier(image)
        return outputs


class Recogniser(nn.Module):
    """The outputs of the backbone and its head."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.backbone = Network(nn.Sequential(_plain_copy(state.backbone)), "reference")
        self.head = state.head()

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        embedding = self.backbone(image)
        return {**self.head(embedding), "embedding": embedding}


class Decoder(nn.Module):
    def __init__(self, state: State) -> None:
        super().__init__()
        self.decoder = _plain_copy(state.student.decoder)
        self.sharpening = sharpening_for(state.config)

    def forward(self, latent: Tensor) -> dict[str, Tensor]:
        image = self.decoder(latent)
        return {"image": image, "sample": self.sharpening(image)} if self.sharpening else {"image": image}


class WithBackbone:
    """student.onnx for a run that has one. Each branch stretches the image to its own side.

    A constant limits the rows that each branch reads. The runtime overrides it to leave a branch all but out.
    """

    def __init__(self, state: State) -> None:
        assert state.backbone is not None
        self.channels = state.config.channels
        self.branches: dict[str, tuple[nn.Module, int]] = {}
        if state.parts.generative:
            self.branches["student"] = Deployed(state), state.config.size
        self.branches["backbone"] = Recogniser(state), state.backbone.side

    def _input(self, name: str, images: Tensor) -> Tensor:
        side = self.branches[name][1]
        if name == "backbone":
            return backbones.stretched(images, side)
        x = F.interpolate(images, side, mode="bilinear", antialias=True)
        return F.conv2d(x, torch.tensor(LUMA)) if self.channels == 1 else x

    def _write_input(self, g: Graph, name: str, x: str) -> str:
        """`_input`, in the graph. It also takes grey images."""
        side = self.branches[name][1]
        kernel = {"mode": "cubic", "cubic_coeff_a": -0.5} if name == "backbone" else {"mode": "linear"}
        x = g("Resize", x, "", "", [side, side], axes=[2, 3], antialias=1, exclude_outside=1, **kernel)
        x = g("Expand", x, [1, 3, 1, 1])
        if name == "backbone":
            return g("Clip", x, 0.0, 1.0)
        return g("Conv", x, np.array(LUMA, np.float32)) if self.channels == 1 else x

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        for name, (module, _) in self.branches.items():
            outputs |= module(self._input(name, images))
        return outputs

    def to_onnx(self, images: Tensor, metadata: Mapping[str, Any], compact: bool) -> onnx.ModelProto:
        g = Graph(tracing.EXPORTER_OPSET)
        outputs: dict[str, Any] = {}
        for name, (module, side) in self.branches.items():
            x = "image"
            if len(self.branches) > 1:
                x = g("Slice", x, [0], g.named_constant(ROWS[name], np.array([2**60 + side])), [0])
            x = self._write_input(g, name, x)
            outputs |= tracing.write(g, module, x, self._input(name, images), compact)
        return g.model({"image": ("channels", "height", "width")}, outputs, metadata)


def prior_of(state: State) -> dict[str, Any]:
    """For decoder.onnx's metadata."""
    prior, table = state.student.prior, state.table()
    weights = prior.probabilities(sampling.weights_for(state, table), table)
    keep = weights > 0
    rows = table.rows(prior.cluster)[keep]
    labels = table.label[rows].tolist()
    undrawn = (state.labels[index] for index in sorted(set(range(len(state.labels))) - set(labels)))
    return {
        "substitutes": {
            str(label): sampling.weights_for(state, table, label=label)[rows].nonzero()[:, 0].tolist()
            for label in undrawn
        },
        "weight": [float(f"{w:.4g}") for w in (weights[keep] / weights.sum()).tolist()],
        "expert": table.expert[rows].tolist(),
        "label": [state.labels[index] if index >= 0 else None for index in labels],
        "mean": pack(array(prior.mean[keep])),
        "factor": pack(array(prior.factor[keep])),
        "noise": pack(array(prior.noise[keep])),
    }
