"""The errors of reading images and of the runtime, and the wording that they share."""

from collections.abc import Sequence

MAX_NAMED = 100


class InputError(ValueError):
    """Something that the user can cure. The message is one line that names the cause and the cure."""


def listed(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def unreadable(failures: Sequence[tuple[str, str]], cure: str = "") -> InputError:
    """One error for all `failures`, each a name and a reason."""
    named = listed([f"{name} ({reason})" for name, reason in failures], MAX_NAMED)
    if len(failures) == 1:
        return InputError(f"{named} cannot be read as an image; convert or remove it{cure}")
    return InputError(f"{len(failures):,} files cannot be read as images: {named}; convert or remove them{cure}")
