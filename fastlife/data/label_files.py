"""Reading labels by file name from a table: CSV as spreadsheets save it, or JSON Lines."""

import contextlib
import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastlife.data.labels import as_label
from fastlife.errors import InputError
from fastlife.types import Label
from fastlife_export.errors import listed
from fastlife_export.folders import is_image

OWN_LABEL_FILES = ("metadata.csv", "metadata.jsonl")
# Headings in lower case without spaces or signs, best first.
FILE_HEADINGS = "filename file filepath path imagepath imagename imagefile image img imageid photo name id".split()  # noqa: SIM905
LABEL_HEADINGS = "label labels class classname labelname category target classid y".split()  # noqa: SIM905
NOT_LABELS = ("text", "caption", "prompt", "split")
MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})([.,]0+)?")
DELIMITERS = "\t;,"
MAX_TITLE_ROWS = 50
MAX_BYTES = 2**30
log = logging.getLogger("fastlife")


class Row(NamedTuple):
    file: str
    label: Label | None


class ColumnsError(InputError):
    """The table does not show which columns hold the files and the labels."""


def read_label_file(path: Path) -> list[Row]:
    if not path.is_file():
        raise InputError(f"the label file {path} does not exist; give a CSV with the columns file and label")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a label file; keep only two columns")
    return parse_labels(path.read_bytes(), path)


def parse_labels(data: bytes, path: Path) -> list[Row]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'")
    return list(_json_rows(text, path) if path.suffix.lower() in (".jsonl", ".ndjson") else _csv_rows(text, path))


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _column(header: Sequence[str], headings: Sequence[str]) -> int | None:
    plain = [_plain(cell) for cell in header]
    return next((plain.index(heading) for heading in headings if heading in plain), None)


def _label_column(header: Sequence[str], file_column: int, path: Path) -> int:
    """The column that is called so, or else the only other one."""
    found = _column(header, LABEL_HEADINGS)
    if found is not None:
        columns = [i for i, cell in enumerate(header) if _plain(cell) == _plain(header[found])]
    else:
        columns = [i for i, cell in enumerate(header) if cell and i != file_column and _plain(cell) not in NOT_LABELS]
    if len(columns) != 1:
        raise ColumnsError(f"{path} has the columns {listed(header, 12)}; head exactly one of them label")
    if found is None and not any(map(is_image, header)):
        log.warning("%s: no column is headed label, so %s is taken for it", path, header[columns[0]])
    return columns[0]


def _json_object(line: str, number: int, path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict):
            return record
    raise InputError(f"line {number} of {path} is not a JSON object; write one object a line")


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    records = {number: _json_object(line, number, path) for number, line in lines if line.strip()}
    keys = list(dict.fromkeys(itertools.chain.from_iterable(records.values())))
    file_column = _column(keys, FILE_HEADINGS)
    if file_column is None:
        raise ColumnsError(f"{path} names no files; give each line the keys file_name and label")
    label_key = keys[_label_column(keys, file_column, path)]
    for number, record in records.items():
        try:
            label = as_label(record.get(label_key))
        except InputError as error:
            raise InputError(f"line {number} of {path}: {error}") from None
        yield Row(str(record.get(keys[file_column], f"(line {number})")), label)


class _Table(NamedTuple):
    delimiter: str
    header: list[str]  # the first row of data, if there is no header
    titles: int  # how many rows come before the data
    file_column: int


def _records(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells):
            yield reader.line_num, cells


def _find_table(text: str, path: Path) -> _Table:
    starts = {}
    for delimiter in DELIMITERS:
        records = itertools.islice(_records(text[: 2**16], delimiter, strict=False), MAX_TITLE_ROWS)
        starts[delimiter] = [cells for _, cells in records]
    for find in (_by_both_headings, _by_file_names, _by_file_heading):
        for delimiter, rows in starts.items():
            table = find(rows, delimiter)
            if table is not None:
                return table
    raise ColumnsError(f"{path} has no columns of files and labels; start it with the header file,label")


def _by_both_headings(rows: list[list[str]], delimiter: str) -> _Table | None:
    for position, row in enumerate(rows):
        if any(map(is_image, row)):
            return None
        column = _column(row, FILE_HEADINGS)
        if column is None or _column(row, LABEL_HEADINGS) is None:
            continue
        below = rows[position + 1] if position + 1 < len(rows) else []
        with_files = [i for i, cell in enumerate(below) if is_image(cell)]
        if with_files and column not in with_files:  # as under id,Datei,label
            column = with_files[0]
        return _Table(delimiter, row, position + 1, column)
    return None


def _by_file_names(rows: list[list[str]], delimiter: str) -> _Table | None:
    """The data starts at the first row that names an image."""
    for position, row in enumerate(rows):
        columns = [i for i, cell in enumerate(row) if is_image(cell)]
        if columns and len(row) > 1:
            above = rows[position - 1] if position else []
            header = above if sum(map(bool, above)) > 1 else row
            return _Table(delimiter, header, position, columns[0])
    return None


def _by_file_heading(rows: list[list[str]], delimiter: str) -> _Table | None:
    for position, row in enumerate(rows):
        column = _column(row, FILE_HEADINGS)
        if column is not None and sum(map(bool, row)) > 1:
            return _Table(delimiter, row, position + 1, column)
    return None


def _csv_rows(text: str, path: Path) -> Iterator[Row]:
    table = _find_table(text, path)
    label_column = _label_column(table.header, table.file_column, path)
    width = max(i for i, cell in enumerate(table.header) if cell) + 1
    missing = set()
    line = 0
    try:
        for line, cells in itertools.islice(_records(text, table.delimiter, strict=True), table.titles, None):
            if any(cells[width:]):
                raise InputError(
                    f"line {line} of {path} has more cells than the header; "
                    f"put quotes around text that holds {table.delimiter!r}"
                )
            cells += [""] * (width - len(cells))
            label = cells[label_column]
            if label in MISSING:
                missing.add(label)
                label = ""
            number = WHOLE_NUMBER.fullmatch(label)
            file = cells[table.file_column] or f"(line {line})"
            yield Row(file, as_label(int(number[1]) if number else label))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV after line {line} ({error}); check its quotes") from error
    if missing:
        log.warning("%s: %s is taken to mean no label", path, listed(sorted(missing)))
