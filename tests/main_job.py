"""The main job through the commands, in the current folder: learn, predict, export with int8, and the runtime.

It is a script so that it can run where nothing is installed but the oldest libraries that fastlife accepts.
"""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import timm
from PIL import Image

from fastlife import create
from fastlife.data import Reader, scenarios
from fastlife_export import Runtime


def fastlife(*arguments):
    subprocess.run([sys.executable, "-m", "fastlife", *arguments], check=True, stdout=subprocess.DEVNULL)


images = scenarios.only(scenarios.embedded(), ["Bag", "Trouser"])[:200]
on_its_side = Image.Exif()
on_its_side[0x0112] = 6
for number, (pixels, label) in enumerate(zip(images.pixels, images.labels, strict=True)):
    Path("photos", label).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(f"photos/{label}/{number}.png")
upright = images.pixels[0, :, 4:, 0]
Image.fromarray(np.rot90(upright)).save("rotated.tiff", exif=on_its_side)
assert np.array_equal(Reader().read("rotated.tiff").pixels, Reader().read(upright[None]).pixels)

fastlife("--help")
fastlife("learn", "--help")
fastlife("learn", "shop", "photos", "--labels", "--steps", "60")
fastlife("predict", "shop", "photos", "-o", "photos.csv")
fastlife("report", "shop")
with open("photos.csv", encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
files = [Path("photos", row["name"]) for row in rows]
for options, tolerance in ([], 1e-3), (["--int8"], 2e-2):
    fastlife("export", "shop", "model", *options)
    runtime = Runtime("model")
    np.testing.assert_allclose(runtime.score(files), [float(row["score"]) for row in rows], rtol=tolerance)
    assert np.mean(np.array(runtime.predict(files)) == [row["label"] for row in rows]) >= 0.99
    assert np.isfinite(runtime.sample(4)).all()

# The same on a backbone, untrained so that nothing is downloaded.
pretrained = timm.create_model
timm.create_model = lambda name, **options: pretrained(name, **options | {"pretrained": False})
recogniser = create("gaussian")
recogniser.learn("photos", True)
recogniser.export("recogniser", int8=True)
recogniser.export("recogniser")
np.testing.assert_allclose(Runtime("recogniser").embed(files[:4]), recogniser.embed(files[:4]), atol=1e-4)
print("the main job works")
