"""Layers that gain inputs or outputs and keep what they have learnt."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def pad_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With zeros at the end of each axis."""
    padded = tensor.new_zeros(*shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


@torch.no_grad()
def grow(layer: nn.Module, inputs: int = 0, outputs: int = 0) -> None:
    """Widens an nn.Linear to at least this size. The new weights are random, as a new layer's are."""
    assert isinstance(layer, nn.Linear)
    rows, columns = layer.weight.shape
    if inputs > columns or outputs > rows:
        wider = nn.Linear(max(inputs, columns), max(outputs, rows)).to(layer.weight.device)
        wider.weight[:rows, :columns], wider.bias[:rows] = layer.weight, layer.bias
        layer.weight, layer.bias = wider.weight, wider.bias
        layer.out_features, layer.in_features = wider.weight.shape
