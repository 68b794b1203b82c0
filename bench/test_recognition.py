"""The commands on a folder of JPEGs, beside the usual script: timm, a DataLoader and RanPAC's head."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastlife
from fastlife.speed.timing import Case
from fastlife_export.runtime import session

PHOTOS = Path(os.environ.get("FASTLIFE_DATA", "data"), "photos", "caltech101")
CPU = torch.device("cpu")
SCRIPT = """
import os, pickle, sys, timm, torch
from torchvision import datasets, transforms
from bench.ranpac import RanPac

command, folder, saved = sys.argv[1:]
model = timm.create_model("mobilenetv4_conv_small.e2400_r224_in1k", pretrained=True, num_classes=0)
model = model.eval().to(memory_format=torch.channels_last)
statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
steps = transforms.Resize((256, 256)), transforms.ToTensor(), transforms.Normalize(*statistics)
images = datasets.ImageFolder(folder, transforms.Compose(steps))
with torch.inference_mode():
    batches = torch.utils.data.DataLoader(images, 32, num_workers=os.cpu_count())
    maps = (model.forward_features(x.contiguous(memory_format=torch.channels_last)) for x, _ in batches)
    features = torch.nn.functional.normalize(torch.cat([x.mean((2, 3)) for x in maps]).sqrt())
    if command == "learn":
        pickle.dump(RanPac(features, torch.tensor(images.targets)), open(saved, "wb"))
    else:
        print(pickle.load(open(saved, "rb"))(features).tolist())
"""


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.mark.parametrize("command", ["learn", "predict"])
def test_commands(compare, folder, command):
    """`predict` uses what `learn` has saved."""
    run, train = folder / "run", PHOTOS / "train"

    def ours():
        if command == "learn":
            shutil.rmtree(run, ignore_errors=True)
        options = ["--labels", "--method", "gaussian"] if command == "learn" else ["-o", folder / "out.csv"]
        python("-m", "fastlife", command, run, train, *options)

    stock = {"the usual script": lambda: python("-c", SCRIPT, command, train, folder / "head")}
    compare(Case(f"gaussian {command}, 2,020 JPEGs", CPU, ours, stock))


@pytest.mark.parametrize("backbone", ["small", "accurate"])
def test_int8(compare, tmp_path, backbone):
    learner = fastlife.create("gaussian", backbone=backbone, device="cpu")
    learner.learn(sorted(PHOTOS.glob("train/a*/*1.jpg")))
    for kind in "float32", "int8":
        learner.export(tmp_path / kind, kind == "int8")
    full, small = (
        session(tmp_path / kind / "student.onnx", threads=torch.get_num_threads()) for kind in ("float32", "int8")
    )
    side = learner.state.backbone.side
    feed = {"image": np.random.default_rng(0).random((8, 3, side, side), np.float32)}
    compare(
        Case(
            f"{backbone} backbone in int8, batch 8",
            CPU,
            lambda: small.run(None, feed),
            {"float32": lambda: full.run(None, feed)},
        )
    )
