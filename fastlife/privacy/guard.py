"""What the networks that can draw get to see of a task, so that they can give none of its images back.

A network memorises images that it sees too often, and a label that few images have is a key to them. So:

- A small task is filled up with patchworks, which limits how often each image is drawn.
  A very small one is replaced by them.
- The images of a label that only a handful have are pooled, and shown without it.
- A handful on their own are never shown, not even as patchworks, whose colours would point to them.
- A few images are held out, to measure what was memorised all the same.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastlife.data.images import Images, join
from fastlife.privacy.patchworks import HANDFUL, clouds, faithful, patchworks, varied
from fastlife.replay.table import POOLED, UNLABELLED
from fastlife.training.settings import TrainingSettings
from fastlife.types import Array

STUDENT_VIEWS, GENERATOR_VIEWS = 32, 64  # how often each may draw one image, on average
DILUTION = 4  # how many times as often a few labelled images may be drawn beside plenty of unlabelled ones
FEWEST_ROWS, MOST_ROWS = 256, 8192  # that a task is filled up to
FEWEST_REAL = 1 / 16  # a smaller share of real images among patchworks teaches nothing but those images
HELD_OUT = 64  # at most, and at most an eighth of the task


@dataclass(frozen=True)
class Shown:
    """The task's images and then patchworks, with the rows of them that each kind of network draws from."""

    pixels: Array
    labels: Tensor  # [rows] the label that each is shown under
    for_generators: Tensor
    for_student: Tensor
    learnt: Array  # the task's rows that are shown, or went into patchworks
    held_out: Array


def rows_needed(settings: TrainingSettings, steps: int) -> tuple[int, int]:
    """For the generators, and for the student."""
    generators = min(MOST_ROWS, max(FEWEST_ROWS, steps * settings.batch // GENERATOR_VIEWS))
    return generators, min(MOST_ROWS, max(generators, steps * settings.student_batch // STUDENT_VIEWS))


def distinct_rows(images: Images) -> Array:
    """The first of each set of identical images."""
    first = {digest: row for row, digest in reversed(list(enumerate(images.digests)))}
    return np.array(sorted(first.values()))


def rare_floor(sizes: Tensor) -> Tensor:
    """The size or weight that a rare class is raised to: half that of the average class."""
    return sizes[sizes > 0].double().mean() / 2


def unguarded(images: Images, labels: Tensor) -> Shown:
    rows = torch.arange(len(images))
    return Shown(images.pixels, labels, rows, rows, rows.numpy(), rows[:0].numpy())


def _groups(rows: Array, labels: Array) -> dict[int, Array]:
    """The rows of each label that enough of them have, and the pool of the other labels' if that has enough."""
    sizes = Counter(labels[rows].tolist())
    keys = np.array([label if sizes[label] >= HANDFUL else POOLED for label in labels[rows].tolist()])
    order = np.argsort(keys, kind="stable")
    present, starts = np.unique(keys[order], return_index=True)
    groups = zip(present.tolist(), np.split(rows[order], starts[1:]), strict=True)
    return {label: members for label, members in groups if len(members) >= HANDFUL}


def _held_out(images: Images, groups: dict[int, Array]) -> list[int]:
    """Chosen by content, so that an image which comes again tends to be held out again. No group becomes a handful."""
    spare: list[int] = []
    for members in groups.values():
        spare += sorted(members.tolist(), key=images.digests.__getitem__)[: len(members) - HANDFUL]
    total = sum(map(len, groups.values()))
    return sorted(spare, key=images.digests.__getitem__)[: min(HELD_OUT, total // 8)]


def _quotas(labels: Tensor, sizes: Tensor, rows: int, labelled_alone: bool) -> Tensor:
    """The rows that each group gets: rare classes are raised, and then all in proportion until there are enough."""
    named, quotas = labels >= 0, sizes.double()
    if named.any():
        raised = (rare_floor(sizes[named]) - quotas[named]).clamp(min=0)
        quotas[named] += raised * (MOST_ROWS / raised.sum()).clamp(max=1)
        if labelled_alone:
            diluted = quotas[~named].sum() >= rows  # then unlabelled images take up most of what the decoder can hold
            quotas[named] *= (rows / (DILUTION if diluted else 1) / quotas[named].sum()).clamp(min=1)
    return (quotas * (rows / quotas.sum()).clamp(min=1)).round().long()


def _without(images: Images, labels: Tensor, distinct: Array, rows: tuple[int, int]) -> Shown:
    pixels, added = images.pixels, torch.arange(rows[1]) + len(images)
    if len(added):
        pixels = np.concatenate([pixels, clouds(len(added), *pixels.shape[2:])])
    labels = torch.cat([labels, torch.full_like(added, POOLED)])
    return Shown(pixels, labels, added[: rows[0]], added, learnt=distinct[:0], held_out=distinct)


def guarded(images: Images, labels: Tensor, rows: tuple[int, int], known: bool, labelled_alone: bool) -> Shown:
    """`rows` come from `rows_needed`. With `labelled_alone`, some batches will be drawn from the labelled rows only.

    In place of a mere handful come clouds or, if their kind of image is `known` already, nothing.
    """
    distinct = distinct_rows(images)
    groups = _groups(distinct, labels.numpy())
    rare = torch.isin(labels, torch.tensor(list(groups), dtype=torch.int64), invert=True) & (labels != UNLABELLED)
    labels = labels.masked_fill(rare, POOLED)
    if not groups:
        return _without(images, labels, distinct, (0, 0) if known else rows)
    held_out = np.array(_held_out(images, groups), np.int64)
    groups = {label: members[~np.isin(members, held_out)] for label, members in groups.items()}
    learnt = np.concatenate(list(groups.values()))
    sizes = torch.tensor([len(members) for members in groups.values()])
    few, many = (_quotas(torch.tensor(list(groups)), sizes, count, labelled_alone).tolist() for count in rows)

    parts, end = [Images(images.pixels)], len(images)
    all_labels = [labels]
    for_generators: list[Tensor] = []
    for_student: list[Tensor] = []
    for (label, members), *quotas in zip(groups.items(), few, many, strict=True):
        labels[members] = label
        blends = faithful(len(members)), varied(len(members), len(learnt))
        for drawn, quota, blend in zip((for_generators, for_student), quotas, blends, strict=True):
            real = members if len(members) >= FEWEST_REAL * quota else members[:0]
            extra = patchworks(images.pixels, members, max(0, quota - len(real)), blend)
            drawn += [torch.from_numpy(real), torch.arange(end, end + len(extra))]
            all_labels.append(torch.full((len(extra),), label))
            parts.append(Images(extra))
            end += len(extra)
    pixels = join(parts).pixels if end > len(images) else images.pixels
    return Shown(pixels, torch.cat(all_labels), torch.cat(for_generators), torch.cat(for_student), learnt, held_out)
