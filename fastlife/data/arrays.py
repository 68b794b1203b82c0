"""Files that hold a whole set as arrays: .npy, .npz and idx."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fastlife.errors import InputError
from fastlife.types import Array
from fastlife_export import naming
from fastlife_export.errors import listed

MAX_ARRAY_BYTES = 2**33  # for formats that cannot be memory-mapped
IMAGE_KEYS = {"x", "data", *naming.IMAGE_WORDS}
LABEL_KEYS = {"y", "label", "labels", "target", "targets", "classes"}
IDX_IMAGES = re.compile(r"idx3.ubyte(\.gz)?$")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def _require_size(path: Path, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(f"{path} unpacks to over {MAX_ARRAY_BYTES >> 30} GiB; save it as .npy, which is streamed")


def read_numpy(path: Path, split: str, labelled: bool) -> tuple[Array, Array | None]:
    """The images and, if they are wanted and stored, their labels."""
    try:
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            return stored, None
        with stored:
            images, labels = _keys(path, list(stored), split)
            _require_size(path, max(member.file_size for member in stored.zip.infolist()))
            return stored[images], stored[labels] if labels and labelled else None
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory; save it as .npy, which is streamed") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or holds Python objects; save plain arrays with numpy.save") from error


def _keys(path: Path, keys: list[str], split: str) -> tuple[str, str | None]:
    """The keys of the images and the labels: as x_train in Keras, train_images in MedMNIST, or arr_0 by default."""
    if sorted(keys) == ["arr_0", "arr_1"]:
        return "arr_0", "arr_1"
    for wanted in (*naming.PREFERRED[split], None):
        own = [key for key in keys if naming.split_of(key) == wanted]
        labels = [key for key in own if _is_one_of(key, LABEL_KEYS)]
        others = [key for key in own if key not in labels]
        images = [key for key in others if _is_one_of(key, IMAGE_KEYS)] or others
        if len(images) == 1 and len(labels) <= 1:
            return images[0], labels[0] if labels else None
        if own:
            break
    held = listed(keys, 12) or "nothing"
    raise InputError(f"{path} holds {held}; name the images x or x_{split}, and their labels y or y_{split}")


def _is_one_of(key: str, known: set[str]) -> bool:
    rest = [word for word in naming.words(key) if word not in naming.SPLIT_WORDS]
    return len(rest) == 1 and rest[0] in known


def idx_of_split(folder: Path, names: list[str], split: str) -> Path:
    """Among the idx files of images in a folder, the one to read."""
    splits = {name: naming.split_of(Path(name).name) for name in sorted(names)}
    usable = ("train", None) if split == "train" else ("test", "val", None, "train")
    for wanted in usable:
        matching = [name for name in splits if splits[name] == wanted]
        if len({name.removesuffix(".gz") for name in matching}) > 1:
            raise InputError(f"{folder} holds several sets of idx images; name one, such as {folder / matching[0]}")
        if matching:
            return folder / matching[0]
    raise InputError(f"{folder} holds only test images; to learn them, name {folder / min(names)}")


def read_idx(path: Path, labelled: bool) -> tuple[Array, Array | None]:
    stem = path.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    labels = [file for file in (path.with_name(stem), path.with_name(stem + ".gz")) if file.is_file()]
    return _idx(path), _idx(labels[0]) if labels and labelled else None


def _idx(path: Path) -> Array:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            zero, kind, axes = struct.unpack(">HBB", file.read(4))
            if zero or kind not in IDX_TYPES:
                raise ValueError("its header is not that of one")
            dtype = np.dtype(IDX_TYPES[kind])
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            size = math.prod(shape) * dtype.itemsize
            _require_size(path, size)
            return np.frombuffer(file.read(size + 1), dtype).reshape(shape)
    except InputError:
        raise
    except (ValueError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole idx file; fetch it again ({error})") from error
