"""What torchrun says about this process. It can be asked before PyTorch is imported."""

import os

from fastlife.errors import InputError


def is_launched() -> bool:
    """Clusters often set some of these variables for a process that runs alone."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return False
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing and os.environ["WORLD_SIZE"] != "1":
        raise InputError(f"RANK and WORLD_SIZE are set, but {missing[0]} is not; start with torchrun, or unset RANK")
    return not missing


def is_first() -> bool:
    """Whether this is the process that writes."""
    return not is_launched() or os.environ["RANK"] == "0"
