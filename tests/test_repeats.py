"""Commands that are stopped, undone or run again lose nothing and learn nothing twice."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import fastlife
from fastlife.data import Reader
from fastlife.runs import RunFolder, folder
from fastlife.training import logs
from helpers import TINY, same_weights, tasks

pytestmark = pytest.mark.usefixtures("few_examples")


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.toml").write_text("".join(f"{name} = {value!r}\n" for name, value in TINY.items()) + "memory = 512")
    for name, task in zip(("june", "july", "august"), tasks(), strict=True):
        np.savez(name, x=task.pixels, y=task.labels)


@pytest.fixture
def learn(cli, monkeypatch):
    def call(*arguments, steps=2, stop_at=None):
        """`stop_at` picks the event at which Ctrl-C is pressed."""

        def watch(self, event):
            if stop_at and stop_at(event):
                raise KeyboardInterrupt

        monkeypatch.setattr(logs.JsonLines, "__call__", watch)
        return cli("learn", "run", *arguments, "--config", "tiny.toml", "--device", "cpu", "--steps", steps)

    return call


def learnt():
    return [task["name"] for task in fastlife.load("run").tasks]


def in_july(event):
    return event["event"] == "step" and event["name"] == "july.npz"


@pytest.mark.parametrize("moment", ["reading", "training", "training, in one command"])
def test_undo_after_an_early_interruption_drops_the_unfinished_task(cli, learn, monkeypatch, moment):
    learn("june.npz", *["july.npz"] * ("one command" in moment), stop_at=in_july)
    june = fastlife.load("run")
    if moment == "reading":
        monkeypatch.setattr(Reader, "read", Mock(side_effect=KeyboardInterrupt))
    if "one command" not in moment:
        assert "interrupted" in learn("july.npz", stop_at=in_july)
    assert cli("status", "run", "--json")["unfinished"] == "july.npz"
    assert cli("undo", "run") == "took back july.npz (unfinished)\n"
    assert same_weights(june, fastlife.load("run"))
    assert cli("undo", "run") == "took back june.npz\n"


@pytest.mark.parametrize("method", ["dts", "cgkd"])
def test_a_source_is_known_by_its_content(cli, learn, method):
    learn("june.npz", "--labels", "--method", method)
    before, june = Path("run/run.json").read_bytes(), tasks()[0].sample(1000)
    np.savez("shuffled", x=june.pixels, y=june.labels)
    for arguments in ["june.npz", "--labels"], ["shuffled.npz", "--labels"], ["june.npz"]:
        assert "nothing new" in learn(*arguments, steps=3)
        assert f"{arguments[0]}: passing over" in cli.said
    assert Path("run/run.json").read_bytes() == before
    assert cli("status", "run", "--json")["unfinished"] is None
    learn("june.npz", "july.npz", "july.npz")
    learn("july.npz", "--labels")
    learn("june.npz", "--again")
    assert learnt() == ["june.npz", "july.npz", "july.npz", "june.npz"]


def test_an_undone_task_can_be_learnt_anew(cli, learn):
    learn("june.npz", "july.npz")
    cli("undo", "run")
    learn("june.npz", "july.npz")
    assert learnt() == ["june.npz", "july.npz"]


def test_other_options_do_not_repeat_the_finished_tasks(learn):
    learn("june.npz", "july.npz", stop_at=in_july)
    learn("june.npz", "july.npz", steps=3)
    assert [(task["name"], task["steps"]) for task in fastlife.load("run").tasks] == [("june.npz", 2), ("july.npz", 3)]


@pytest.mark.parametrize("sources", [["june.npz", "july.npz"], ["july.npz"], ["june.npz", "july.npz", "august.npz"]])
def test_a_stream_goes_on_where_it_stopped_under_any_options(learn, sources):
    learn("june.npz", "july.npz", "--method", "cgkd", stop_at=lambda event: event.get("position", 0) > 1100)
    learn(*sources, steps=3)
    assert sum(task["images"] for task in fastlife.load("run").tasks) == 1000 * max(2, len(sources))


def test_a_command_left_unfinished_in_format_2_keeps_its_finished_tasks(learn):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-2" / "dts", "run")
    body = json.loads(Path("run/run.json").read_text())
    body["pending"] = {"command": "0" * 64, "name": "july.npz", "task": 1, "position": 0, "progress": None}
    del body["checksum"]
    Path("run/run.json").write_text(json.dumps(body | {"checksum": folder._checksum(body)}))
    Path("tiny.toml").write_text("")
    learn("june.npz", "july.npz")
    assert learnt()[2:] == ["july.npz"]


def test_a_damaged_checkpoint_costs_only_its_task(cli, learn):
    arguments = "june.npz", "july.npz", "--checkpoint-seconds", 0
    learn(*arguments, stop_at=in_july)
    Path("run", RunFolder("run").manifest()["pending"]["progress"]["file"]).write_bytes(b"")
    learn(*arguments)
    assert "checkpoint of july.npz is damaged" in cli.said
    assert learnt() == ["june.npz", "july.npz"]
