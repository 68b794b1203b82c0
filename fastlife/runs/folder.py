"""A run on disk: run.json names immutable tensor files, and replacing it is the one moment when anything changes.

docs/run-format.md describes the format.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastlife.errors import InputError, writing
from fastlife.runs import outputs
from fastlife.runs.migrations import migrated, migrated_tensors

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 3
MANIFEST, LOCK, NOTICE, READING = "run.json", ".lock", ".learning", ".reading-"
PARTS = "parts/"  # the tensors named parts/NAME/... have a file for each NAME, which states share
_OURS = re.compile(r"(state|progress|part)-[0-9a-f]{16}\.safetensors|\.partial")
Json = dict[str, Any]


def _checksum(body: Json) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _sync_folder(path: Path) -> None:
    """Windows, SMB shares and WSL's drives refuse this, and make a rename durable by themselves."""
    try:
        with writing(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def _files(entry: Json) -> list[Json]:
    """A state's own, and its parts'."""
    return [entry, *entry.get("parts", {}).values()]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def state_files(self) -> list[Path]:
        return [file for file in self.path.glob("state-*") if _OURS.fullmatch(file.name)]

    def manifest(self) -> Json:
        """`current` and `previous` are saved states or None. `pending` describes an unfinished command."""
        file = self.path / MANIFEST
        if not self.exists():
            cure = "make one with fastlife learn"
            if self.state_files() and not (self.path / ".starting").exists():
                cure = f"its {MANIFEST} is missing, which fastlife recover mends"
            raise InputError(f"{self.path} is not a fastlife run; {cure}")
        damaged = InputError(f"{file} is damaged, or is not fastlife's; run fastlife recover on its folder")
        try:
            body = json.loads(file.read_text(encoding="utf-8"))
        except ValueError:
            raise damaged from None
        if not isinstance(body, dict) or not isinstance(body.get("format"), int):
            raise damaged
        if body["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {body['format']}, newer than this fastlife's {FORMAT}; upgrade fastlife"
            )
        if body.pop("checksum", None) != _checksum(body):
            raise damaged
        return migrated(body)

    def revision(self) -> int:
        return int(self.manifest()["current"]["learner"]["revision"]) if self.exists() else 0

    def origin(self) -> str | None:
        """What identifies the current state, if there is one that has ever learnt anything."""
        current = self.manifest()["current"] if self.exists() else None
        return current["sha256"] if current and current["learner"]["revision"] else None

    def contents(self, entry: Json) -> bytes:
        file = self.path / Path(entry["file"]).name
        data = file.read_bytes() if file.is_file() else b""
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise InputError(
                f"{file} is missing or fails its checksum; restore it from a backup, or run fastlife recover"
            )
        return data

    def is_whole(self, entry: Json) -> bool:
        try:
            for own in _files(entry):
                self.contents(own)
        except InputError:
            return False
        return True

    def tensors(self, entry: Json) -> "dict[str, Tensor]":
        from safetensors.torch import load

        return load(self.contents(entry))

    def verified(self) -> tuple[Json, list[bytes]]:
        """The manifest, and the contents of its current state's files."""
        while True:
            manifest = self.manifest()
            try:
                return manifest, [self.contents(entry) for entry in _files(manifest["current"])]
            except (InputError, FileNotFoundError):
                if self.manifest()["current"] == manifest["current"]:  # otherwise a writer moved on meanwhile
                    raise

    def read(self) -> "tuple[Json, dict[str, Tensor], str]":
        """The current state's description, tensors and origin."""
        from safetensors.torch import load

        manifest, (own, *parts) = self.verified()
        current = manifest["current"]
        tensors = migrated_tensors(current, load(own))
        for name, data in zip(current.get("parts", {}), parts, strict=True):
            tensors |= {f"{PARTS}{name}/{key}": tensor for key, tensor in load(data).items()}
        return current["learner"], tensors, current["sha256"]

    def require_free(self) -> None:
        if self.path.exists() and not (self.path.is_dir() and all(map(self._leftover, self.path.iterdir()))):
            raise InputError(f"{self.path} exists and is not a fastlife run; name a new or empty folder")

    def strangers(self) -> list[Path]:
        """The files in the folder that are not the run's own."""
        files = (file for file in sorted(self.path.rglob("[!.]*")) if file.is_file())
        return [file for file in files if not _OURS.fullmatch(file.name) and file.name not in (MANIFEST, outputs.LOG)]

    @contextlib.contextmanager
    def locked(self, create: bool = False) -> Iterator["RunFolder"]:
        """Writing needs this. The folder must be a run or, with `create`, new or empty."""
        if self.exists() or not create:
            self.manifest()
        else:
            self.require_free()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock():
            if self.exists():  # a writer may have been killed before it had tidied up
                self._remove_unnamed(self.manifest())
            yield self

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases it when the process ends, however it ends."""
        import filelock

        lock = filelock.FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is writing to {self.path}; wait until it ends") from None
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def announcing(self, name: str) -> Iterator[None]:
        """Around the start of a command, before the manifest can describe it. If the command is killed or
        interrupted there, `undo` drops it rather than the finished task before it."""
        if self.exists():
            self.put(NOTICE, json.dumps(name).encode())
        try:
            yield
        except Exception:
            (self.path / NOTICE).unlink(missing_ok=True)
            raise
        (self.path / NOTICE).unlink(missing_ok=True)

    def unfinished(self) -> str | None:
        """The name of what the last command left unfinished."""
        if pending := self.manifest()["pending"]:
            return str(pending["name"])
        try:
            return str(json.loads((self.path / NOTICE).read_bytes()))
        except FileNotFoundError:
            return None

    def _leftover(self, file: Path) -> bool:
        """Whether a run that was killed before its first manifest can have left this. It has one state at most."""
        if file.name.startswith(("state-", "part-")) and _OURS.fullmatch(file.name):
            return (self.path / ".starting").exists()
        return file.name.startswith(READING) or file.name in (LOCK, ".partial", ".starting", ".DS_Store")

    def put(self, name: str, data: bytes, temporary: str = ".partial") -> None:
        """Writes one file atomically."""
        partial = self.path / temporary
        try:
            with writing(self.path / name), partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(self.path)

    def store(self, kind: str, tensors: "Mapping[str, Tensor]", metadata: dict[str, str] | None = None) -> Json:
        """Writes a file that nothing names yet, and returns its entry."""
        from safetensors.torch import save

        data = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata)
        digest = hashlib.sha256(data).hexdigest()
        entry = {"file": f"{kind}-{digest[:16]}.safetensors", "sha256": digest}
        if not self.exists():
            (self.path / ".starting").touch()
        if not self.is_whole(entry):
            self.put(entry["file"], data)
        return entry

    def update(self, **changes: Json | None) -> None:
        empty = {"current": None, "previous": None, "pending": None}
        self.replace((self.manifest() if self.exists() else empty) | changes)

    def replace(self, manifest: Json) -> None:
        """Replaces the manifest, then removes the files that it no longer names."""
        body: Json = manifest | {"format": FORMAT}
        self.put(MANIFEST, json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode())
        self._remove_unnamed(body)
        for file in self.path.iterdir():
            if file.name in (".starting", NOTICE) or file.name.startswith(READING):
                file.unlink()

    def _remove_unnamed(self, manifest: Json) -> None:
        entries = manifest["current"], manifest["previous"], (manifest["pending"] or {}).get("progress")
        named = {own["file"] for entry in entries if entry for own in _files(entry)}
        for file in self.path.iterdir():
            if _OURS.fullmatch(file.name) and file.name not in named:
                file.unlink()

    def _store_state(self, description: Json, tensors: "Mapping[str, Tensor]") -> Json:
        own: dict[str, Tensor] = {}
        groups: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if name.startswith(PARTS):
                part, _, key = name.removeprefix(PARTS).partition("/")
                groups.setdefault(part, {})[key] = tensor
            else:
                own[name] = tensor
        entry = {"learner": description, "parts": {name: self.store("part", group) for name, group in groups.items()}}
        return self.store("state", own, {"fastlife": json.dumps({"format": FORMAT} | entry)}) | entry  # for `recover`

    def _erase(self, description: Json) -> None:
        """Removes the outputs that may show what has been forgotten."""
        outputs.remove_outputs(self.path)
        if (self.path / outputs.LOG).exists():
            self.put(outputs.LOG, outputs.losses_of(self.path, {task["name"] for task in description["tasks"]}))

    def write(
        self, description: Json, tensors: "Mapping[str, Tensor]", pending: Json | None = None, undoable: bool = True
    ) -> str:
        """Makes this the current state and returns its origin. With `undoable`, `undo` brings back the one before."""
        current = self._store_state(description, tensors)
        before = self.manifest()["current"] if self.exists() else None
        changes: dict[str, Json | None] = {"current": current, "pending": pending}
        if before is not None and description["erasures"] > before["learner"]["erasures"]:
            self._erase(description)
            changes["previous"] = None
        elif before is not None and undoable and before["learner"]["revision"] != description["revision"]:
            changes["previous"] = before
        self.update(**changes)
        return str(current["sha256"])

    def undo(self) -> list[str]:
        """Takes back the unfinished task if there is one, and otherwise the last. Returns their names."""
        manifest = self.manifest()
        pending, previous = manifest["pending"], manifest["previous"]
        if (name := self.unfinished()) is not None and not (pending and pending["position"]):
            self.update(pending=None)
            return [f"{name} (unfinished)"]
        if previous is None:
            raise InputError(f"{self.path} has nothing to undo; a run keeps only the state before its last task")
        for entry in _files(previous):
            self.contents(entry)
        self.update(current=previous, previous=None, pending=None)
        tasks = manifest["current"]["learner"]["tasks"][len(previous["learner"]["tasks"]) :]
        return [task["name"] for task in tasks] or ["the last change"]
