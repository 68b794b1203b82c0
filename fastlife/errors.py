"""The errors that a user can cure. Their message names the cause and the cure."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping


class InputError(ValueError):
    """Something that the user can cure. The message is one line."""


class DivergedError(InputError):
    """Training produced numbers that are not finite."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    known = list(known)
    near = difflib.get_close_matches(str(name), known, 1, 0.5 if len(known) < 12 else 0)
    cure = f"did you mean {near[0]}?" if near else f"use {', '.join(known)}"
    return InputError(f"unknown {kind} {name!r}; {cure}")


def look_up[T](table: Mapping[str, T], kind: str, name: str) -> T:
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system names no file when a write fails, as on a full disk. This adds the name."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise
