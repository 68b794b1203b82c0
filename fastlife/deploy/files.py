"""Putting an export's files in place. An earlier export may be replaced, and nothing else."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from fastlife.errors import InputError, writing

NAMES = ("student.onnx", "decoder.onnx")


def _is_export(file: Path) -> bool:
    try:
        model = onnx.load(file, load_external_data=False)
    except DecodeError:
        return False
    return {"preprocessing", "labels", "method"} <= {entry.key for entry in model.metadata_props}


def require_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; name a folder for the ONNX files")
    for file in (out / name for name in NAMES):
        if file.exists() and not _is_export(file):
            raise InputError(f"{file} exists and is not an export of fastlife; move it, or name another folder")


def put_in_place(models: Mapping[str, onnx.ModelProto], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out, prefix=".export") as staging:
        for name, model in models.items():
            onnx.save(model, Path(staging, name))
        for name in NAMES:
            if name in models:
                Path(staging, name).replace(out / name)
            else:  # another run's
                (out / name).unlink(missing_ok=True)
