"""Listing the files of a folder, without those that systems and runs put there."""

import json
import logging
import os
import unicodedata
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import InputError

# Formats that may not be readable are listed too, so that such a picture is named rather than passed over.
SUFFIXES = frozenset(
    "png apng jpg jpeg jpe jfif jp2 bmp gif tif tiff webp avif pbm pgm ppm pnm tga heic heif hif jxl".split()  # noqa: SIM905
)
SYSTEM_FOLDERS = frozenset(
    {
        "__macosx",
        "__pycache__",
        "$recycle.bin",
        "system volume information",
        "lost+found",
        "#recycle",
        "#snapshot",
        "@eadir",
        "@recycle",
        "@recently-snapshot",
        "@__thumb",
        "network trash folder",
    }
)
log = logging.getLogger("fastlife")


@dataclass(frozen=True)
class Listing:
    """The files of a folder or an archive."""

    path: Path
    names: list[str]  # from `path`, with forward slashes
    fetch: Callable[[str], Any]  # gives a file's path or its bytes, or the UnreadableError that says why not
    passed_over: list[str]  # hidden files, system folders and runs

    def read(self, name: str) -> bytes:
        file = self.fetch(name)
        if isinstance(file, InputError):
            raise InputError(f"{self.path / name} cannot be read ({file}); make the archive again")
        return file if isinstance(file, bytes) else Path(file).read_bytes()


def is_image(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in SUFFIXES


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FOLDERS


def composed(text: str) -> str:
    """macOS stores accents decomposed and other systems composed; both give one name."""
    return unicodedata.normalize("NFC", text)


def list_folder(path: Path) -> Listing:
    """Links to folders are followed last, so that a folder is known by its own name, and is listed once."""
    names = []
    passed_over = []
    seen: set[Path] = set()
    root = path.resolve()
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        folder = path / prefix
        real = folder.resolve()
        if real in seen or real in root.parents or (prefix and real in folder.parent.resolve().parents):
            log.warning("left out %s: it is a link to a folder that is read already, or that holds the source", folder)
            continue
        seen.add(real)
        for entry in _entries(folder):
            name = prefix + entry.name
            if is_hidden(entry.name):
                passed_over.append(name)
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(name + "/")
            elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry):
                names.append(name)
            elif os.path.isdir(entry):
                waiting.append(name + "/")
            elif is_image(name) and not os.path.exists(entry):
                names.append(name)  # to be named among the unreadable
            else:
                log.warning("left out %s: it is a broken link, or not a file", entry.path)
                passed_over.append(name)
    start = os.path.join(path.absolute(), "")
    return without_runs(Listing(path, names, lambda name: start + name, passed_over))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}") from error


def without_runs(listing: Listing) -> Listing:
    """A run that is kept inside the source is not one of its classes."""
    folders = [name.removesuffix("run.json") for name in listing.names if name.endswith("/run.json")]
    if not folders:
        return listing
    with_state = {name.rpartition("state-")[0] for name in listing.names if name.endswith(".safetensors")}
    runs = tuple(folder for folder in folders if folder in with_state or _is_manifest(listing, folder + "run.json"))
    for run in runs:
        log.info("%s: left out the run %s", listing.path, run)
    names = [name for name in listing.names if not name.startswith(runs)]
    return replace(listing, names=names, passed_over=[*listing.passed_over, *runs])


def _is_manifest(listing: Listing, name: str) -> bool:
    try:
        body = json.loads(listing.read(name))
    except (OSError, ValueError):
        return False
    return isinstance(body, dict) and "format" in body and "current" in body
