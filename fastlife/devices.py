"""The device that a name stands for."""

import os

import torch

from fastlife.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return CPU
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise InputError(f"there is no GPU cuda:{number}, as PyTorch sees {torch.cuda.device_count()}; use device cpu")
    return torch.device("cuda", number)
