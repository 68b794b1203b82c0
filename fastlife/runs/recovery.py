"""Mending a run whose manifest or current state is damaged, from the state files that are whole."""

import hashlib
import json
from pathlib import Path

from fastlife.errors import InputError
from fastlife.runs.folder import FORMAT, MANIFEST, Json, RunFolder
from fastlife.runs.migrations import migrated


def _described(file: Path) -> Json | None:
    """A whole state file's entry for the manifest. Files of formats 1 and 2 do not describe themselves."""
    from safetensors import safe_open

    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    if digest[:16] not in file.name:
        return None
    with safe_open(file, "numpy") as tensors:
        metadata = tensors.metadata() or {}
    if "fastlife" not in metadata:
        return None
    own = json.loads(metadata["fastlife"])
    if own["format"] > FORMAT:
        raise InputError(f"{file} has format {own['format']}, newer than this fastlife's {FORMAT}; upgrade fastlife")
    entry = {"file": file.name, "sha256": digest, "learner": own["learner"], "parts": own["parts"]}
    return dict(migrated({"format": own["format"], "current": entry, "previous": None, "pending": None})["current"])


def recover(folder: RunFolder) -> list[str]:
    """Makes the newest whole state the current one. Returns the names of the files that it set aside."""
    if not folder.state_files():
        raise InputError(f"{folder.path} holds no state file; restore the run from a backup")
    with folder.lock():
        try:
            manifest = folder.manifest()
        except InputError:
            states = [state for state in map(_described, folder.state_files()) if state and folder.is_whole(state)]
            states.sort(key=lambda state: state["learner"]["revision"], reverse=True)
            states = [state for state in states if state["learner"]["erasures"] == states[0]["learner"]["erasures"]]
            aside = [folder.path / MANIFEST] if folder.exists() else []
        else:
            named = list(filter(None, [manifest["current"], manifest["previous"]]))
            states, aside = list(filter(folder.is_whole, named)), []
            if states == named:
                raise InputError(f"{folder.path} is whole, so there is nothing to recover")
        if not states:
            raise InputError(f"no state in {folder.path} is whole and describes itself; restore the run from a backup")
        current, previous = states[0], states[1] if len(states) > 1 else None
        kept = {state["file"] for state in states[:2]}
        aside += [file for file in folder.state_files() if file.name not in kept]
        for file in aside:
            file.replace(file.with_name(f"{file.name}.old"))
        folder.replace({"current": current, "previous": previous, "pending": None})
    return [f"{file.name}.old" for file in aside]
