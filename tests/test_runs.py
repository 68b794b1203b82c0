"""The run folder survives anything."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import fastlife
from fastlife import InputError
from fastlife.data.images import join
from fastlife.learning import Request
from fastlife.resuming import learn_into
from fastlife.runs import FORMAT, RunFolder
from fastlife.snapshots import snapshot
from helpers import METHODS, TINY, error, own_backbone, python, same_weights, tasks, taught, tiny

FIXTURES = Path(__file__).parent / "fixtures"


def command(run, sources, *options):
    settings = [word for name, value in TINY.items() for word in ("--set", f"{name}={value}")]
    return ["-m", "fastlife", "learn", run, *sources, "--labels", "--device", "cpu", *settings, *options]


@pytest.fixture
def sources(tmp_path):
    for i, task in enumerate(tasks()[:2]):
        np.savez(tmp_path / f"{i}.npz", x=task.pixels, y=task.labels)
    return [tmp_path / "0.npz", tmp_path / "1.npz"]


@pytest.mark.parametrize("method", ["dts", "cgkd"])
def test_real_kills_end_in_the_weights_of_an_unbroken_run(tmp_path, sources, method):
    options = ["--method", method, "--steps", 90, "--set", "memory=512", "--checkpoint-seconds", 0.05]
    assert python(*command(tmp_path / "unbroken", sources, *options)).returncode == 0
    folder, resumed = RunFolder(tmp_path / "broken"), command(tmp_path / "broken", sources, *options)

    def reached():
        pending = folder.manifest()["pending"] if folder.exists() else None
        return pending and pending["progress"] and (pending["task"], pending["position"], pending["progress"]["steps"])

    for number, later in [(signal.SIGKILL, False), (signal.SIGINT, False), (signal.SIGKILL, True)]:
        before = reached()
        process = subprocess.Popen(
            [sys.executable, *map(str, resumed)],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        while (now := reached()) in (None, before) or (later and now[:2] == (0, 0)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.003)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == (130 if number == signal.SIGINT else -number)
        fastlife.load(folder.path)
    assert "resuming" in python(*resumed).stderr
    assert same_weights(fastlife.load(folder.path), fastlife.load(tmp_path / "unbroken"))
    assert len(fastlife.load(folder.path).tasks) == 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("few_examples")
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch, method):
    work = [task[:300] for task in tasks()]
    work = [join(work)] if method == "cgkd" else work

    def attempt(run):
        learner = fastlife.load(run, device="cpu") if RunFolder(run).exists() else tiny(method, max_experts=2)
        with RunFolder(run).locked(create=True) as folder:
            learn_into(folder, learner.state, learner.origins, work, Request(2), interval=0)
        return learner

    expected, sync = attempt(tmp_path / "unbroken"), os.fsync
    for allowed in range(200):
        left = iter(range(allowed))

        def failing(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)
        try:
            attempt(tmp_path / "run")
            break
        except OSError as failure:
            assert str(tmp_path / "run") in failure.filename
            if RunFolder(tmp_path / "run").exists() and not RunFolder(tmp_path / "run").manifest()["pending"]:
                break
    assert allowed > 8
    assert same_weights(fastlife.load(tmp_path / "run"), expected)


def test_a_second_writer_is_refused(tmp_path, sources):
    taught(count=1).save(tmp_path / "run")
    with RunFolder(tmp_path / "run").locked():
        result = python(*command(tmp_path / "run", sources))
        assert len(fastlife.load(tmp_path / "run").tasks) == 1
    assert result.returncode == 1
    assert "another process is writing" in result.stderr


def test_damage_and_newer_formats_are_named(tmp_path):
    taught(count=1).save(tmp_path)
    (state,), manifest = tmp_path.glob("state-*"), tmp_path / "run.json"
    text, data = manifest.read_text(), bytearray(state.read_bytes())
    for changed, message in (
        (text.replace("Trouser", "Trousex"), "run.json is damaged"),
        (text[:99], "damaged"),
        (text.replace(f'"format": {FORMAT}', '"format": 7'), "format 7"),
    ):
        manifest.write_text(changed)
        with pytest.raises(InputError, match=message):
            fastlife.load(tmp_path)
    manifest.write_text(text)
    data[-5] ^= 1
    state.write_bytes(data)
    with pytest.raises(InputError, match=f"{state.name} is missing or fails its checksum"):
        fastlife.load(tmp_path)


def test_nothing_else_is_ever_overwritten(tmp_path):
    learner = taught(count=1)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    learner.save(tmp_path / "run")
    stale = fastlife.load(tmp_path / "run")
    learner.learn(tasks()[1], steps=1)
    learner.save(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "no manifest", ignore=shutil.ignore_patterns("run.json"))
    for who, where in (
        (learner, "mine"),
        (learner, "mine/notes.txt"),
        (learner, "no manifest"),
        (tiny(), "run"),
        (stale, "run"),
    ):
        with pytest.raises(InputError, match=r"not a fastlife run|does not continue"):
            who.save(tmp_path / where)
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["notes.txt"]
    assert same_weights(learner, fastlife.load(tmp_path / "run"))


@pytest.mark.parametrize("method", ["dts", "cgkd"])
def test_undo(tmp_path, method):
    learner = tiny(method, memory=512)
    with RunFolder(tmp_path).locked(create=True) as folder:
        learn_into(folder, learner.state, learner.origins, [tasks()[0]], Request(2))
        before, names = fastlife.load(tmp_path), {file.name for file in tmp_path.glob("state-*")}
        learn_into(folder, learner.state, learner.origins, [tasks()[1]], Request(2))
        assert folder.undo() == [tasks()[1].name]
        with pytest.raises(InputError, match="nothing to undo"):
            folder.undo()
    assert same_weights(before, fastlife.load(tmp_path))
    assert {file.name for file in tmp_path.glob("state-*")} < names


@pytest.mark.parametrize("method", METHODS)
def test_a_run_holds_no_image_and_does_not_grow_with_the_data(tmp_path, method):
    sizes, task = [], tasks()[0]
    for copies in (1, 10):
        learner = tiny(method)
        learner.learn(join([task] * copies), True, 3)
        learner.save(tmp_path / str(copies))
        sizes.append(sum(file.stat().st_size for file in (tmp_path / str(copies)).iterdir()))
        assert all(
            t.dtype != torch.uint8 and not {1000, 10_000, 5000} & set(t.shape)
            for t in snapshot(learner.state)[1].values()
        )
    assert sizes[1] == pytest.approx(sizes[0], rel=0.03)


def fixture_of(version, name, tmp_path):
    """Copies the run. Returns the answers that it gave, and the options that load it."""
    folder = FIXTURES / f"format-{version}"
    shutil.copytree(folder / name, tmp_path / "run")
    options = {"backbone": own_backbone()} if name in ("photographs", "gaussian") else {}
    return json.loads((folder / "expected.json").read_text())[name], options | {"device": "cpu"}


@pytest.mark.parametrize(("version", "name"), [*itertools.product([1, 2, 3], METHODS), (3, "photographs")])
@pytest.mark.usefixtures("few_examples")
def test_every_format_opens_whole_and_goes_on(tmp_path, version, name):
    expected, options = fixture_of(version, name, tmp_path)
    learner = fastlife.load(tmp_path / "run", **options)
    images = tasks("test")[0][:2]
    assert [task["decision"] for task in learner.tasks] == ["expand", "expand"]
    assert learner.labels == expected["labels"]
    np.testing.assert_allclose(learner.encode(images), expected["latent"], atol=1e-4)
    np.testing.assert_allclose(learner.reconstruct(images).mean((1, 2)), expected["columns"], atol=1e-4)
    np.testing.assert_allclose(learner.score(images), expected["score"], rtol=1e-3)
    assert learner.learn(tasks("test")[1], True, 2)["expert"] == 1
    learner.save(tmp_path / "run")
    assert same_weights(learner, fastlife.load(tmp_path / "run", **options))
    with RunFolder(tmp_path / "run").locked() as folder:
        folder.undo()
    np.testing.assert_allclose(fastlife.load(folder.path, **options).encode(images), expected["latent"], atol=1e-4)


def test_a_saved_recogniser_opens_whole_and_goes_on(tmp_path):
    expected, options = fixture_of(3, "gaussian", tmp_path)
    learner, images = fastlife.load(tmp_path / "run", **options), tasks("test")[0][:2]
    np.testing.assert_allclose(learner.probabilities(images), expected["probabilities"], atol=1e-3)
    np.testing.assert_allclose(learner.score(images), expected["score"], rtol=1e-3)
    learner.learn(tasks("test")[2], True)
    assert learner.labels == [*expected["labels"], "Ankle boot", "Bag"]


def test_a_first_task_left_unfinished_in_format_1_starts_again(tmp_path, sources):
    run = shutil.copytree(FIXTURES / "format-1" / "unfinished", tmp_path / "run")
    assert fastlife.load(run).tasks == []
    assert python(*command(run, sources[:1], "--steps", 2)).returncode == 0
    assert [task["steps"] for task in fastlife.load(run).tasks] == [2]
    assert not list(run.glob("progress-*"))


LAUNCHER = (
    "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)


def on_two_processes(*arguments):
    return python(*LAUNCHER.split(), *arguments, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("other images", "error: ranks 0 and 1 hold different images as task.npz"),
        ("no source", "error: rank 1: task.npz does not exist"),
        ("the same images", "error: ranks 0 and 1 do not share run"),
    ],
)
def test_ranks_that_see_different_files_are_refused(tmp_path, sources, second, message):
    for rank, source in enumerate(
        [sources[0], {"other images": sources[1], "the same images": sources[0]}.get(second)]
    ):
        (tmp_path / str(rank)).mkdir()
        if source:
            shutil.copy(source, tmp_path / str(rank) / "task.npz")
    script = tmp_path / "apart.py"
    script.write_text(f"import os; from fastlife.cli import main; os.chdir('{tmp_path}/' + os.environ['RANK']); main()")
    result = on_two_processes(script, *command("run", ["task.npz"], "--steps", 2)[2:])
    assert result.returncode
    assert message in result.stderr
    assert RunFolder(tmp_path / "0" / "run").origin() is None


def on_one_and_two_processes(tmp_path, sources, *options):
    options = [*options, "--steps", 6, "--set", "batch=32", "--set", "student_batch=32", "--json"]
    one = python(*command(tmp_path / "one", sources, *options))
    two = on_two_processes(*command(tmp_path / "two", sources, *options))
    assert two.returncode == 0, two.stderr
    first, second = (json.loads(result.stdout)["tasks"] for result in (one, two))
    assert [task["decision"] for task in second] == ["expand", "expand"]
    assert second[1]["scores"] == pytest.approx(first[1]["scores"], rel=1e-6)
    return [fastlife.load(tmp_path / name) for name in ("one", "two")]


@pytest.mark.parametrize("options", ["--method gmm", "--method cgkd", "--set expert=flow --set flow_steps=1"])
def test_two_processes_match_one(tmp_path, sources, options):
    learners = on_one_and_two_processes(tmp_path, sources, *options.split())
    assert error(*(torch.cat([p.flatten() for p in learner.state.modules.parameters()]) for learner in learners)) < 1e-3


@pytest.mark.parametrize(("method", "optimisers"), [("dts", 4), ("lgaa", 5)])
def test_two_processes_give_a_gan_the_gradients_of_one(tmp_path, sources, method, optimisers):
    """Some of a critic's gradients cancel to rounding noise, which Adam turns into whole steps. So the weights
    are held still, and each optimiser's moments are compared."""
    rates = [word for name in ("", "expert_", "critic_") for word in ("--set", f"{name}learning_rate=1e-8")]
    one, two = (
        snapshot(run.state).tensors for run in on_one_and_two_processes(tmp_path, sources, "--method", method, *rates)
    )
    names = {key.rpartition("/")[0] for key in one if key.startswith("optimisers/")}
    assert len(names) == optimisers
    for name in names:
        keys = [key for key in one if key.startswith(f"{name}/") and not key.endswith("count")]
        assert error(*(torch.cat([tensors[key][0].flatten() for key in keys]) for tensors in (one, two))) < 1e-4


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EACCES, errno.ENOTSUP])
def test_a_share_that_cannot_sync_a_folder(tmp_path, monkeypatch, code):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", files_only)
    learner = taught(count=1)
    learner.save(tmp_path)
    assert same_weights(learner, fastlife.load(tmp_path))


def damage(file, how):
    if how == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.fixture
def two_states(tmp_path):
    """A run's learner before and after its last task."""
    learner = taught(count=1)
    learner.save(tmp_path)
    before = fastlife.load(tmp_path)
    learner.learn(tasks()[1][:300], True, 2)
    learner.save(tmp_path)
    return before, learner


@pytest.mark.parametrize("how", ["missing", "cut short"])
def test_a_lost_manifest_is_recovered_from_the_states(cli, tmp_path, two_states, how):
    assert "nothing to recover" in cli("recover", tmp_path)
    damage(tmp_path / "run.json", how)
    assert "fastlife recover" in cli("status", tmp_path)
    assert cli("recover", tmp_path).startswith("recovered")
    assert same_weights(two_states[1], fastlife.load(tmp_path))
    assert snapshot(fastlife.load(tmp_path).state)[0] == snapshot(two_states[1].state)[0]
    cli("undo", tmp_path)
    assert same_weights(two_states[0], fastlife.load(tmp_path))


@pytest.mark.parametrize("how", ["missing", "cut short"])
def test_status_fails_on_a_damaged_state_and_recovery_goes_back(cli, tmp_path, two_states, how):
    name = RunFolder(tmp_path).manifest()["current"]["file"]
    damage(tmp_path / name, how)
    assert cli("status", tmp_path).startswith(f"error: {tmp_path / name} is missing or fails its checksum")
    assert cli("recover", tmp_path, "--json")["set_aside"] == [f"{name}.old"] * (how == "cut short")
    assert same_weights(two_states[0], fastlife.load(tmp_path))


def test_saving_again_keeps_the_state_for_undo(cli, tmp_path, two_states):
    fastlife.load(tmp_path, learning_rate=0.1).save(tmp_path)
    cli("undo", tmp_path)
    assert same_weights(two_states[0], fastlife.load(tmp_path))
