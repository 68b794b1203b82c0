"""What the rest of fastlife needs of the runtime package's file handling."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import fastlife_export.errors
from fastlife.errors import InputError
from fastlife_export.folders import is_image, list_folder


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """The runtime package cannot import fastlife, so its errors become ours here."""
    try:
        yield
    except fastlife_export.errors.InputError as error:
        raise InputError(str(error)) from error


def image_files(folder: Path) -> list[Path]:
    """Every image below `folder`, of every split."""
    with own_errors():
        return [folder / name for name in sorted(list_folder(folder).names) if is_image(name)]
