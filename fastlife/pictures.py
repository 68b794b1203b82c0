"""Images laid out as one picture, or saved as a data set."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastlife.data.tensors import to_pixels
from fastlife.errors import InputError
from fastlife.types import Label

LONGEST_NAME = 255  # bytes, on the usual file systems


def grid(images: Tensor, columns: int) -> Image.Image:
    """NCHW in [0, 1], row by row, with white lines between. Small images are enlarged to 64 pixels."""
    scale = max(1, 64 // images.shape[2])
    cells = F.pad(images.repeat_interleave(scale, 2).repeat_interleave(scale, 3), (1, 1, 1, 1), value=1)
    cells = torch.cat([cells, cells.new_ones(-len(cells) % columns, *cells.shape[1:])]).unflatten(0, (-1, columns))
    pixels = cells.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return Image.fromarray((255 * pixels.squeeze(2)).round().byte().numpy())


def in_pairs(above: Tensor, below: Tensor, columns: int = 12) -> Image.Image:
    """Rows of `above`, each followed by the same row of `below`."""
    columns = min(columns, len(above))
    padded = [
        torch.cat([x, x.new_ones(-len(x) % columns, *x.shape[1:])]).unflatten(0, (-1, columns)) for x in (above, below)
    ]
    return grid(torch.stack(padded, 1).flatten(0, 2), columns)


def folder_name(label: Label) -> str:
    """Whatever could not be part of a file's name, or would hide the folder, is percent-encoded."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*%]|^\.|[. ]$', lambda found: f"%{ord(found[0]):02X}", str(label))
    if len(os.fsencode(name)) > LONGEST_NAME:
        raise InputError(f"the label {name[:40]}... is too long for a folder's name; shorten it with rename")
    return name


def save_data_set(folder: Path, parts: Iterable[tuple[str, Tensor]]) -> None:
    """One PNG file an image, in the sub-folder that each part names."""
    numbers = itertools.count()
    for name, images in parts:
        own = folder / name
        own.mkdir(parents=True, exist_ok=True)
        for pixels in to_pixels(images):
            Image.fromarray(pixels.squeeze()).save(own / f"{next(numbers):06}.png")
