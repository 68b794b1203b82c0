"""Finding images on disk: folders, NumPy files, idx files, and the sets that torchvision downloads."""

import gzip
import logging
import math
import os
import struct
import unicodedata
import zipfile
import zlib
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np

from fastlife.errors import InputError, writing
from fastlife_export.preprocess import Array

# Formats that Pillow may not read are listed too, so that such a picture is named rather than passed over.
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "png apng jpg jpeg jpe jfif jp2 bmp gif tif tiff webp avif pbm pgm ppm pnm tga heic heif jxl".split()  # noqa: SIM905
)
DOWNLOADS = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "stl10": "STL10",
}
MAX_ARRAY_BYTES = 2**33  # for formats that cannot be memory-mapped
log = logging.getLogger("fastlife")


def image_files(folder: Path) -> list[Path]:
    """Every image below `folder`, sorted. Hidden files and folders, and files of other kinds, are left out."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}")

    found: list[Path] = []
    others: list[Path] = []
    seen = set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        visible = (name for name in sorted(folders) if not name.startswith(".") and name not in ("__MACOSX", "@eaDir"))
        folders[:] = [name for name in visible if os.path.realpath(os.path.join(root, name)) not in seen]
        for path in (Path(root, name) for name in files if not name.startswith(".")):
            (found if path.suffix.lower() in SUFFIXES else others).append(path)
    if found and others:
        log.info("%s: left out %d files that are not images, such as %s", folder, len(others), others[0].name)
    return sorted(found, key=lambda path: relative_name(path, folder))


def relative_name(path: Path, folder: Path) -> str:
    """macOS stores accents decomposed and other systems composed; both give one name."""
    return unicodedata.normalize("NFC", path.relative_to(folder).as_posix())


def _require_size(path: Path, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(f"{path} unpacks to over {MAX_ARRAY_BYTES >> 30} GiB; save it as .npy, which is streamed")


def read_numpy(path: Path, split: str) -> tuple[Array, Array | None]:
    try:
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            return stored, None
        with stored:
            ending = f"_{split}" if f"x_{split}" in stored else ""
            if f"x{ending}" not in stored:
                raise InputError(f"{path} holds {', '.join(stored) or 'nothing'}; name the images x or x_{split}")
            _require_size(path, max(member.file_size for member in stored.zip.infolist()))
            return stored[f"x{ending}"], stored.get(f"y{ending}")
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory; save it as .npy, which is streamed") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or holds Python objects; save plain arrays with numpy.save") from error


def idx_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*idx3?ubyte*") if path.is_file())


def read_idx(path: Path, split: str) -> tuple[Array, Array | None]:
    """`path` is an idx file of images, or a folder of them."""
    if path.is_dir():
        every = idx_files(path)
        words = ("train",) if split == "train" else ("t10k", "test")
        matching = [file for file in every if any(word in file.name for word in words)] or every
        if len({file.name.removesuffix(".gz") for file in matching}) > 1:
            raise InputError(f"{path} holds several sets of idx images; name one, such as {matching[0]}")
        path = matching[0]
    stem = path.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    labels = next((file for file in (path.with_name(stem), path.with_name(stem + ".gz")) if file.is_file()), None)
    return _idx(path), None if labels is None else _idx(labels)


def _idx(path: Path) -> Array:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            zero, kind, axes = struct.unpack(">HBB", file.read(4))
            if (zero, kind) != (0, 8):
                raise ValueError("not unsigned bytes")
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            _require_size(path, math.prod(shape))
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except InputError:
        raise
    except (ValueError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole idx file; fetch it again ({error})") from error


def download(name: str, split: str) -> Any:
    """Processes that want one set take turns, so the first downloads it and the others find it."""
    import filelock

    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastlife")
    which = {"split": split} if name in ("svhn", "stl10") else {"train": split == "train"}
    try:
        import torchvision

        root.mkdir(parents=True, exist_ok=True)
        with writing(root), filelock.FileLock(root / f".{name}.lock"):
            return getattr(torchvision.datasets, DOWNLOADS[name])(root, download=True, **which)
    except ImportError as error:
        package = (error.name or "torchvision").partition(".")[0]
        raise InputError(f"{name} needs {package}; run pip install {package}") from error
    except (OSError, RuntimeError, ValueError, EOFError, AssertionError, TypeError) as error:
        if isinstance(error, URLError | ConnectionError | TimeoutError) or "Error downloading" in str(error):
            raise InputError(
                f"{name} could not be downloaded; check the network, or give a path to its files"
            ) from error
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"the copy of {name} in {root} is damaged; delete it, and it is downloaded again") from error
