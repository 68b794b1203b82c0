import codecs
import contextlib
import csv
import json
import os
import pty
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from fastlife.config import read_toml
from helpers import TINY, python, tasks

CLASSES = {"T-shirt": "=1+1", "Trouser": "<script>[red]x\x1b[2J", "Sandal": "007", "Sneaker": "größer, 猫"}
TOML = "".join(f"{name} = {value!r}\n" for name, value in TINY.items()) + "steps = 30\ndevice = 'cpu'\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two folders of pictures, and a run that learnt each in a process of its own, the first deleted meanwhile."""
    root = tmp_path_factory.mktemp("home")
    (root / "tiny.toml").write_text(TOML)
    for name, task in zip(("june", "<b>july"), tasks(), strict=False):
        for i, (pixels, label) in enumerate(zip(task.pixels[:120], task.labels, strict=False)):
            (root / name / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name / CLASSES[label] / f"{i}.png")
    shutil.copytree(root / "june", root / "gone")
    for source in ("gone", "<b>july"):
        result = python(
            "-m", "fastlife", "learn", "run", source, "--labels", "--config", "tiny.toml", "--tensorboard", cwd=root
        )
        assert (result.returncode, result.stderr) == (0, "")
        shutil.rmtree(root / "gone", ignore_errors=True)
    return root


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def test_status_check_eval_and_distance(cli):
    status = cli("status", "run", "--json")
    assert (status["method"], status["experts"]) == ("dts", 2)
    assert [(t["name"], t["decision"], t["expert"]) for t in status["tasks"]] == [
        ("gone", "expand", 0),
        ("<b>july", "expand", 1),
    ]
    assert "above the frechet threshold" in cli("status", "run")
    check = cli("check", "run", "june", "--json")
    assert (check["decision"], check["expert"], len(check["scores"])) == ("reuse", 0, 2)
    assert cli("check", "run", "june").startswith("reuse: expert 0 is nearest")
    first, _ = cli("eval", "run", "june", "<b>july", "--json")["sources"]
    assert list(first) == ["name", "count", "mse", "psnr", "ssim", "accuracy", "classes", "confusions"]
    assert first["count"] == 120
    assert "samples (appearance)" in cli("eval", "run", "june", "--frechet")
    assert (
        cli("distance", "june", "june", "--json")["distance"]
        < 1e-5
        < 1
        < cli("distance", "june", "<b>july", "--json")["distance"]
    )


def test_logs():
    events = [json.loads(line) for line in Path("run/log.jsonl").read_text().splitlines()]
    assert [event["event"] for event in events] == ["decision", "step", "step", "task"] * 2
    assert len(list(Path("run/tensorboard").iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "cells"),
    [
        (["sample", "-n", 9], (3, 3)),
        (["sample", "--teacher", "--label", "007", "-n", 4], (2, 2)),
        (["reconstruct", "june"], (12, 4)),
        (["interpolate", "june"], (10, 6)),
        (["interpolate", "june", "<b>july", "--steps", 4], (4, 6)),
        (["traverse", "june"], (9, 8)),
    ],
)
def test_pictures(cli, tmp_path, arguments, cells):
    cli(arguments[0], "run", *arguments[1:], "-o", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").size == (66 * cells[0], 66 * cells[1])


def test_translate_undo_and_export(cli, tmp_path):
    run = tmp_path / "run"
    for _ in range(2):
        cli("learn", run, "june", "--method", "gmm", "--targets", "june", "--config", "tiny.toml", "--again")
    assert cli("undo", run) == "took back june\n"
    assert cli("status", run, "--json")["experts"] == 1
    assert cli("translate", run, "june", "-o", tmp_path / "t.png").startswith("wrote")
    assert set(cli("export", run, tmp_path / "out", "--int8", "--json")["int8"]) == {"bytes", "ms_for_64", "mse"}


def test_names_stay_text_in_the_csv_and_the_page(cli, tmp_path):
    cli("predict", "run", "june", "-o", tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (list(rows[0]), len(rows)) == (["name", "expert", "score", "label", "confidence", "unknown"], 120)
    assert (tmp_path / "p.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert {row["name"].split("/")[0] for row in rows} == {"'=1+1", CLASSES["Trouser"]}
    assert {row["label"] for row in rows} <= {"'=1+1", *list(CLASSES.values())[1:]}

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(Path(cli("report", "run", "--json")["file"]).read_text(encoding="utf-8"))
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:10] for tag, attributes in tags if tag == "img"] == ["data:image"] * 9
    assert [tag for tag, _ in tags].count("figcaption") == 4
    assert all(name in "".join(texts) for name in [*CLASSES.values(), "<b>july"])
    assert "forgetting" not in "".join(texts).lower()  # the page has no real image to measure that on


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learn", "run", "june", "--size", 64], "made with size 32, not 64"),
        (["learn", "run", "june", "--method", "gmm"], "made with method dts"),
        (["learn", "june", "june"], "is not a fastlife run"),
        (["learn", "new", "june", "missing"], "missing does not exist"),
        (["learn", "new", "june", "--set", "stpes=3"], "did you mean steps"),
        (["learn", "new", "june", "--set", "features=nothing"], "unknown features"),
        (["learn", "new", "june", "--steps", 0], "steps must be from 1"),
        (["learn", "new", "june", "--config", "none.toml"], "none.toml: No such file"),
        (["learn", "new", "june", "--method", "cycle-cvae"], "needs a label"),
        (["learn", "new", "june", "--backend", "fast"], "unknown backend"),
        (["status", "june"], "is not a fastlife run"),
        (["eval", "run", "tiny.toml"], "cannot be read as an image"),
        (["sample", "run", "--label", "cat"], r"<script>[red]x\x1b[2J"),
        (["sample", "run", "--label", "007", "--label", "=1+1"], "takes one label"),
        (["forget", "run", "--label", "007", "--label", "=1+1", "--yes"], "takes one label"),
        (["sample", "run", "-o", "run/run.json"], "end it with .png"),
        (["predict", "run", "june", "-o", "run/run.json"], "end it with .csv"),
        (["report", "run", "-o", "run/run.json"], "end it with .html"),
        (["export", "run", "tiny.toml"], "is a file"),
        (["demo", "run"], "holds a run already"),
        (["bench", "--only", "chek"], "did you mean check"),
    ],
)
def test_errors_are_one_line_and_change_nothing(cli, arguments, message):
    before = Path("run/run.json").read_bytes()
    line = cli(*arguments)
    assert line.startswith("error: ")
    assert message in line
    assert "\n" not in line
    assert Path("run/run.json").read_bytes() == before
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "data", [b"\xef\xbb\xbf" + TOML.encode(), TOML.replace("\n", "\r\n").encode(), TOML.strip().encode()]
)
def test_config_files_as_editors_save_them(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    assert read_toml(tmp_path / "c.toml") == read_toml(Path("tiny.toml"))


@pytest.mark.parametrize("arguments", [["--help"], ["learn", "--help"], ["status", "run"]])
def test_quick_commands_import_nothing_heavy(arguments):
    result = python("-X", "importtime", "-m", "fastlife", *arguments)
    assert result.returncode == 0
    assert not {"torch", "numpy", "PIL", "onnxruntime"} & {
        line.split("|")[-1].strip() for line in result.stderr.splitlines()
    }


def test_completion():
    environment = os.environ | {"_FASTLIFE_COMPLETE": "complete_bash", "COMP_WORDS": "fastlife re", "COMP_CWORD": "1"}
    assert python("-m", "fastlife", env=environment).stdout.split() == ["recover", "rename", "reconstruct", "report"]


def test_a_terminal_gets_progress(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "fastlife", "learn", tmp_path / "run", "june", "--config", "tiny.toml", "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # the terminal has closed. If nobody read it, the command would wait
        while chunk := os.read(screen, 65536):
            shown += chunk
    assert json.loads(process.communicate()[0])["experts"] == 1
    assert b"june" in shown


def test_demo(cli, tmp_path):
    result = cli("demo", tmp_path / "demo", "--steps", 120, "--json")
    assert result["mse"]["with replay"][0] < result["mse"]["without replay"][0] / 2
    assert result["mse"]["in ONNX Runtime"] == pytest.approx(result["mse"]["with replay"], rel=1e-3)
    assert Image.open(result["picture"]).width > 500


def test_bench(cli):
    rows = cli("bench", "--experts", 2, "--images", 40, "--dimensions", 8, "--width", 4, "--batch", 8, "--json")["rows"]
    assert [row["case"].split()[0] for row in rows] == [
        "expansion",
        "expansion",
        "D-TS",
        "critic",
        "U-Net",
        "multi-expert",
        "Fréchet",
        "nearest",
        "moments,",
    ]
    assert all(row["ratio"] == min(row["stock_ms"].values()) / row["ms"] for row in rows)


def test_a_diverged_task_keeps_the_run_and_a_lower_rate_cures_it(cli, tmp_path):
    learn = "learn", tmp_path / "run", "--config", "tiny.toml", "--set"
    for done, source in enumerate(["june", "<b>july"]):
        assert "diverged" in cli(*learn, "learning_rate=1e6", source)
        assert len(cli("status", tmp_path / "run", "--json")["tasks"]) == done
        assert len(cli(*learn, "learning_rate=1e-3", source, "--json")["tasks"]) == done + 1


def test_a_name_outside_the_terminals_encoding(tmp_path):
    picture = tmp_path / "猫.png"
    result = python("-m", "fastlife", "sample", "run", "-o", picture, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("\\u732b.png\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(("command", "name"), [("sample", "a.png"), ("predict june", "a.csv"), ("report", "a.html")])
def test_a_full_disk_is_named(cli, tmp_path, command, name):
    (tmp_path / name).symlink_to("/dev/full")
    verb, *source = command.split()
    assert cli(verb, "run", *source, "-o", tmp_path / name) == f"error: {tmp_path / name}: No space left on device"


@pytest.mark.parametrize("command", ["reconstruct", "interpolate", "traverse", "translate"])
def test_a_picture_never_replaces_its_source(cli, tmp_path, command):
    photo = next(Path("june").rglob("*.png"))
    before = photo.read_bytes()
    (tmp_path / "link.png").symlink_to(photo.resolve())
    for source, output in (photo, photo), ("june", photo.resolve()), (photo, tmp_path / "link.png"):
        assert "is an image of the source" in cli(command, "run", source, "-o", output)
    assert photo.read_bytes() == before
