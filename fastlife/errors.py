"""The errors that a user can cure. Their message names the cause and the cure."""

import contextlib
import os
from collections.abc import Iterator

from fastlife_export.errors import InputError

__all__ = ["DivergedError", "InputError", "writing"]


class DivergedError(InputError):
    """Training produced numbers that are not finite."""


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system names no file when a write fails, as on a full disk. This adds the name."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise
