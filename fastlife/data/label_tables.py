"""Finding each file's row in a table of labels by file name."""

import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fastlife.data.label_files import OWN_LABEL_FILES, Row, parse_labels, read_label_file
from fastlife.data.labels import as_label
from fastlife.errors import InputError
from fastlife.types import Label
from fastlife_export.errors import listed
from fastlife_export.folders import Listing, composed

MAX_NAMED = 20
MAX_PARTS = 8  # how many of a path's last parts are compared
log = logging.getLogger("fastlife")


def _parts(name: str) -> list[str]:
    return [part for part in composed(name).replace("\\", "/").split("/") if part not in ("", ".")]


def _endings(parts: list[str]) -> Iterator[tuple[int, str]]:
    """`a/b.png` ends in `a/b.png` and in `b.png`. The longest comes first, and each has its number of parts."""
    for length in range(min(len(parts), MAX_PARTS), 0, -1):
        yield length, "/".join(parts[-length:]).casefold()


class _Match(NamedTuple):
    files: list[int]
    length: int  # how many parts of the row's path agree
    whole: bool  # whether that is all of them


class _Files:
    """Files by how their paths end, since a row may give less of a path than we know, or another machine's."""

    def __init__(self, names: Sequence[str], folder: str) -> None:
        self.names = names
        self.folder = _parts(folder)
        self.exact = {"/".join(_parts(name)): position for position, name in enumerate(names)}

    @cached_property
    def by_ending(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for position, name in enumerate(self.names):
            for _, ending in _endings(self.folder + _parts(name)):
                index[ending].append(position)
                index[ending.rpartition(".")[0]].append(position)
        return index

    def match(self, file: str) -> _Match | None:
        parts = _parts(file)
        exact = self.exact.get("/".join(parts))
        if exact is not None:
            return _Match([exact], len(parts), True)
        for length, ending in _endings(parts):
            if ending in self.by_ending:
                return _Match(self.by_ending[ending], length, length == len(parts))
        return None


class LabelTable:
    def __init__(self, rows: list[Row], name: str) -> None:
        self.rows = rows
        self.name = name
        self.used: set[int] = set()
        self.files_without_row: list[str] = []

    @classmethod
    def given(cls, labels: Any) -> "LabelTable | None":
        """The table of a mapping, or of a label file's path."""
        if isinstance(labels, Mapping):
            return cls([Row(str(file), as_label(label)) for file, label in labels.items()], "the labels")
        if isinstance(labels, str | os.PathLike):
            return cls(read_label_file(Path(labels).expanduser()), os.fspath(labels))
        return None

    @classmethod
    def own(cls, listing: Listing, images: Sequence[str]) -> "LabelTable | None":
        """The table of the metadata files in the folders that lead to `images`."""
        candidates = [name for name in listing.names if name.lower().endswith(OWN_LABEL_FILES)]
        if not candidates:
            return None
        folders = {parent for name in set(map(posixpath.dirname, images)) for parent in Path(name, "_").parents}
        rows = []
        files = []
        for name in sorted(candidates):
            folder, file = posixpath.split(name)
            if file.lower() in OWN_LABEL_FILES and Path(folder) in folders:
                files.append(str(listing.path / name))
                found = parse_labels(listing.read(name), listing.path / name)
                rows += [Row(posixpath.join(folder, row.file), row.label) for row in found]
        return cls(rows, listed(files)) if files else None

    def labels(self, names: Sequence[str], folder: str = "", left_out: Sequence[str] = ()) -> list[Label | None]:
        """The label of each file in `folder`. Rows of the files that were `left_out`, such as test images, are fine."""
        best = self._best_rows(_Files(names, folder))
        if not best:
            example = f", which has rows such as {self.rows[0].file}" if self.rows else ""
            raise InputError(f"no file such as {names[0]} is in {self.name}{example}; name the files as they are here")
        self.files_without_row += [name for position, name in enumerate(names) if position not in best]
        labels: list[Label | None] = [None] * len(names)
        for position, numbers in best.items():
            self.used.update(numbers)
            labels[position] = self._agreed(numbers, names[position])
        others = _Files(left_out, folder)
        for number, row in enumerate(self.rows):
            if number not in self.used and others.match(row.file):
                self.used.add(number)
        if all(label is None for label in labels):
            log.warning("%s: the labels of %s are all empty", self.name, listed(names))
        return labels

    def _best_rows(self, files: _Files) -> dict[int, list[int]]:
        """For each file, the numbers of the rows that agree with most of its path."""
        matches = {number: files.match(row.file) for number, row in enumerate(self.rows)}
        folders_agree = any(match.length > 1 for match in matches.values() if match)
        best: dict[int, list[int]] = {}
        lengths: dict[int, int] = {}
        for number, match in matches.items():
            if match is None or (folders_agree and match.length == 1 and not match.whole):
                continue
            if len(match.files) > 1:
                alike = listed([files.names[position] for position in match.files])
                raise InputError(f"{self.rows[number].file} in {self.name} could be {alike}; give its whole path")
            position = match.files[0]
            if match.length > lengths.get(position, 0):
                lengths[position] = match.length
                best[position] = []
            if match.length == lengths[position]:
                best[position].append(number)
        return best

    def _agreed(self, numbers: list[int], name: str) -> Label | None:
        labels = {str(self.rows[n].label): self.rows[n].label for n in numbers if self.rows[n].label is not None}
        if len(labels) > 1:
            raise InputError(f"{name} has the labels {listed(list(labels))} in {self.name}; keep one row a file")
        return next(iter(labels.values()), None)

    def report(self) -> None:
        """Names what was not matched."""
        unused = [row.file for number, row in enumerate(self.rows) if number not in self.used]
        if unused:
            log.warning("%s: no file was found for %s", self.name, listed(unused, MAX_NAMED))
        if self.files_without_row:
            log.warning("%s: no row, and so no label, for %s", self.name, listed(self.files_without_row, MAX_NAMED))
