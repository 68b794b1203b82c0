"""The items of a list, a Dataset, a DataLoader or a stream: single pictures or batches, with or without labels."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from fastlife.data.images import Images
from fastlife_export.pictures import as_array, is_encoded, picture_of

LABEL_KEYS = ("label", "labels", "y", "target", "class", "cls", "fine_label")


class Item(NamedTuple):
    x: Any
    y: Any  # None if it came without labels
    single: bool  # one picture, not a batch


def is_stream(source: Any) -> bool:
    """Whether the source may be endless."""
    source = source.dataset if isinstance(source, DataLoader) else source
    return isinstance(source, Iterable) and not isinstance(source, Sized) and not is_encoded(source)


def is_used_up(source: Any) -> bool:
    """Whether reading the source may use it up. A progress bar around a generator has a length, but does."""
    repeatable = hasattr(source, "__getitem__") or isinstance(source, DataLoader) or is_encoded(source)
    return is_stream(source) or (isinstance(source, Iterable) and not repeatable)


def is_shuffled(source: Any) -> bool:
    """Whether the source is a DataLoader that may not keep the order of its images."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    sampler = source.sampler if source.batch_sampler is None else getattr(source.batch_sampler, "sampler", None)
    return not (isinstance(sampler, SequentialSampler) and source.in_order)


def items_of(source: Any) -> Iterator[Item]:
    channels_first = _holds_chw(source)
    for item in _in_order(source):
        x, y = _pair(item)
        if isinstance(x, Images | list | tuple):
            yield Item(x, y, single=False)
        elif is_encoded(x):
            yield Item(x, y, single=True)
        else:
            x = as_array(x)
            if x.ndim != 3 or x.shape[2] <= 4:
                yield Item(x, y, single=x.ndim <= 3)
                continue
            if channels_first is None and len(x) > 1:
                channels_first = _looks_chw(len(x), y, is_stream(source))
            yield Item(x, y, single=channels_first is not False and len(x) in (1, 3, 4))


def _in_order(source: Any) -> Iterable[Any]:
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        indexed: Any = source
        return (indexed[i] for i in range(len(indexed)))
    return source


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return picture_of(item), next((item[key] for key in LABEL_KEYS if key in item), None)
    if not isinstance(item, list | tuple) or not item:
        return item, None
    return item[0], item[1] if len(item) > 1 else None


def _holds_chw(source: Any) -> bool | None:
    """Whether three axes mean one CHW picture, not a batch of grey ones. None leaves that to the first item."""
    if isinstance(source, DataLoader):
        return source.batch_sampler is None
    return True if isinstance(source, Dataset) else None


def _looks_chw(length: int, y: Any, stream: bool) -> bool:
    if y is not None:
        return as_array(y).size != length
    return length == 3 or (length == 4 and not stream)
