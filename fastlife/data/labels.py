"""What counts as a label, and when two labels are the same class."""

import logging
from collections.abc import Iterable, Sequence, Set
from typing import Any

from fastlife.errors import InputError
from fastlife.types import Label
from fastlife_export.folders import composed
from fastlife_export.pictures import as_array

UNLABELLED = -1  # as torchvision and Hugging Face mark it
TRUTHS = {"true": "1", "false": "0"}
log = logging.getLogger("fastlife")


def as_label(value: Any) -> Label | None:
    """Whole numbers stay numbers and text stays text. None, NaN, -1 and empty text mark an unlabelled image."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        if len(value) != 1:
            raise InputError(f"a label is a row of {len(value)} values; give one class an image, not one-hot rows")
        return as_label(value[0])
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return composed(value).strip() or None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int):
        return None if value == UNLABELLED else value
    if value is None or (isinstance(value, float) and value != value):
        return None
    raise InputError(f"the label {value!r} is neither text nor a whole number")


def as_labels(values: Any) -> list[Label | None]:
    if hasattr(values, "shape"):
        if len(values.shape) == 0 or tuple(values.shape[1:]) not in ((), (1,)):
            raise InputError(f"the labels have shape {tuple(values.shape)}; give one class an image, not one-hot rows")
        values = as_array(values).reshape(-1).tolist()
    if isinstance(values, str | bytes | Set) or not isinstance(values, Iterable):
        raise InputError("labels must be one class an image, in order or by file name, or True for the source's own")
    return [as_label(value) for value in values]


def require_count(images: int, labels: int) -> None:
    if images != labels:
        raise InputError(f"there are {images} images and {labels} labels; give one label an image")


def reconciled(known: Sequence[Label], labels: Sequence[Label | None]) -> list[Label | None]:
    """`labels`, each in the spelling of the `known` label that it differs from only by case, spaces or the like."""
    by_text = {str(label): label for label in known}
    by_essence: dict[str, list[Label]] = {}
    for old in known:
        by_essence.setdefault(_essence(old), []).append(old)
    fresh: dict[str, Label] = {}
    for label in labels:
        if label is None or str(label) in by_text:
            continue
        alike = by_essence.get(_essence(label), [])
        if len(alike) > 1:
            raise InputError(f"the label {label!r} could be {alike[0]!r} or {alike[1]!r}; spell it as one of them")
        if alike:
            log.warning("the label %r is taken for the known label %r", label, alike[0])
            by_text[str(label)] = alike[0]
            continue
        first = fresh.setdefault(_essence(label), label)
        if str(first) != str(label):
            raise InputError(f"the labels {first!r} and {label!r} are nearly the same; spell them alike, or rename one")
        by_text[str(label)] = label
    return [None if label is None else by_text[str(label)] for label in labels]


def _essence(label: Label) -> str:
    """Single letters keep their case, since `a` and `A` are two classes of handwriting."""
    text = " ".join(composed(str(label)).split())
    if len(text) > 1:
        text = text.casefold()
    return TRUTHS.get(text, text)
