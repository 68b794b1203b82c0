"""The errors that a user can cure. Their message names the cause and the cure."""

from fastlife_export.errors import InputError

__all__ = ["DivergedError", "InputError"]


class DivergedError(InputError):
    """Training produced numbers that are not finite."""
