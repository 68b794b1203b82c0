"""The sets that torchvision downloads."""

import os
from pathlib import Path
from typing import Any
from urllib.error import URLError

from fastlife.errors import InputError, writing

DOWNLOADS = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "stl10": "STL10",
}


def download(name: str, split: str) -> Any:
    """Processes that want one set take turns, so the first downloads it and the others find it."""
    import filelock

    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastlife")
    which = {"split": split} if name in ("svhn", "stl10") else {"train": split == "train"}
    try:
        import torchvision

        root.mkdir(parents=True, exist_ok=True)
        with writing(root), filelock.FileLock(root / f".{name}.lock"):
            return getattr(torchvision.datasets, DOWNLOADS[name])(root, download=True, **which)
    except ImportError as error:
        package = (error.name or "torchvision").partition(".")[0]
        raise InputError(f"{name} needs {package}; run pip install {package}") from error
    except (OSError, RuntimeError, ValueError, EOFError, AssertionError, TypeError) as error:
        if isinstance(error, URLError | ConnectionError | TimeoutError) or "Error downloading" in str(error):
            raise InputError(
                f"{name} could not be downloaded; check the network, or give a path to its files"
            ) from error
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"the copy of {name} in {root} is damaged; delete it, and it is downloaded again") from error
