"""The error shared by fastlife and its runtime."""


class InputError(ValueError):
    """Something that the user can cure. The message is one line that names the cause and the cure."""
