"""Runs of earlier formats, read as today's. Their tensor files never change."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]
_NETWORKS = "encoder|decoder|classifier|generator|critic|solver|echo|downs\\.\\d|ups\\.\\d"


def _count_images(teacher: Json) -> None:
    """Each mode gets its part, by weight, of its domain's images."""
    for number, domain in enumerate(teacher["domains"]):
        modes = [mode for mode in teacher["modes"] if mode["domain"] == number]
        total = sum(mode["weight"] for mode in modes)
        for mode in modes:
            mode["images"] = round(domain["images"] * mode["weight"] / total) if total else 0


def _memories(learner: Json) -> list[Json]:
    """Formats 1 and 2 list all domains and clusters, as `modes`, in one teacher, and know them by position."""
    teacher, memories = learner["teacher"], []
    _count_images(teacher)
    for expert in teacher["experts"]:
        held = {number: domain for number, domain in enumerate(teacher["domains"]) if domain["expert"] == expert}
        domains = [
            {"id": number, "tasks": _tasks_of(learner, number)} | {k: v for k, v in domain.items() if k != "expert"}
            for number, domain in held.items()
        ]
        clusters = [
            mode | {"id": number, "label": None if mode["label"] < 0 else str(learner["labels"][mode["label"]])}
            for number, mode in enumerate(teacher["modes"])
            if mode["domain"] in held
        ]
        for cluster in clusters:
            cluster["tasks"] = _tasks_of(learner, cluster["domain"])
        parts = {"echo": expert in teacher["echoes"], "translator": expert in teacher["translators"]}
        memories.append({"id": expert, "domains": domains, "clusters": clusters} | parts)
    return memories


def _tasks_of(learner: Json, domain: int) -> list[str]:
    """A task's record names only its expert, so it is counted for every domain that this expert then held."""
    holder, names = domain, []
    for task in learner["tasks"]:
        if task["expert"] == holder and (holder == domain or task["decision"] == "reuse"):
            names.append(task["name"])
        for pruned in task.get("pruned", []):
            holder = pruned["into"] if pruned["expert"] == holder else holder
    return list(dict.fromkeys(names))


def _to_format_3(state: Json) -> None:
    learner = state["learner"]
    config = learner["config"]
    conditional = (
        config["decoder_sees_expert"] or config["decoder_sees_label"] or config["method"] in ("lgaa", "cycle-cvae")
    )
    config |= {"private": config["preset"] != "paper", "student": "conditional" if conditional else "autoencoder"}
    learner |= {"sources": {}, "networks": [], "revision": learner.pop("lessons"), "memories": _memories(learner)}
    config |= {"backbone": "none", "backbone_side": 224, "bits": 0}
    learner |= {"gaussians": [], "erasures": 0}
    learner["parameters"]["backbone"] = 0
    learner["issued"] = len(learner.pop("teacher")["domains"])
    state["format"] = 2  # of its tensors


def migrated(manifest: Json) -> Json:
    states = [state for state in (manifest["current"], manifest["previous"]) if state]
    if manifest["format"] < 2:
        for state in states:
            state["learner"]["config"] |= {"classifier": "reader", "classifier_effort": 1.0, "smoothing": 0.0}
    if manifest["format"] < 3:
        for state in states:
            _to_format_3(state)
        if manifest["pending"]:  # its checkpoint is of training that could memorise, so that task starts again
            manifest["pending"] |= {"command": None, "progress": None}
    return manifest


def _weight_name(name: str) -> str:
    name = re.sub(rf"(^|\.)({_NETWORKS})\.(?=\d)", r"\1\2.layers.", name)
    name = re.sub(r"^teacher\.experts\.(\d+)\.(solver|echo|translator)\.", r"memories.\1.contents.\2.", name)
    name = name.replace("teacher.experts.", "memories.").replace(".shaper.", ".prior.")
    name = name.replace("expert_head.", "expert_head.layers.0.").replace("prior.mode", "prior.cluster")
    return f"method.{name}" if name.startswith("critic.") else name


def _optimiser_names(saved: "dict[str, Tensor]") -> dict[str, str]:
    """Moments were keyed from the root, and an expert's optimiser was NAME@ID. Now each lies under its owner."""
    names = {}
    for old in (name for name in saved if name.startswith("optimisers/")):
        _, optimiser, key = old.split("/")
        optimiser, _, expert = optimiser.partition("@")
        owner = "method" if optimiser == "critic" else "student"
        if expert:
            owner = f"memories.{expert}.contents" if optimiser in ("solver", "translator") else f"memories.{expert}"
        names[old] = f"optimisers/{owner}/{optimiser}/{_weight_name(key).removeprefix(owner + '.')}"
    return names


def migrated_tensors(state: Json, saved: "dict[str, Tensor]") -> "dict[str, Tensor]":
    """`state` is the manifest's entry for them."""
    if "format" not in state:
        return saved
    import torch

    learner = state["learner"]
    old = {_weight_name(name.removeprefix("weights/")): t for name, t in saved.items() if name.startswith("weights/")}
    weights = {name: tensor for name, tensor in old.items() if not name.startswith(("teacher.", "store."))}
    if learner["config"]["student"] != "conditional":
        del weights["student.codes"]
    held: list[int] = []
    for memory in learner["memories"]:
        ids, prefix = [cluster["id"] for cluster in memory["clusters"]], f"memories.{memory['id']}"
        held += ids
        weights |= {
            f"{prefix}.contents.{name}": old[f"teacher.{name}"][ids] for name in ("codes", "centres", "latents")
        }
        if "store.modes" in old:
            own = torch.isin(old["store.modes"], torch.tensor(ids))
            names = {"pixels": "pixels", "clusters": "modes", "keys": "keys"}
            weights |= {f"{prefix}.{new}": old[f"store.{name}"][own] for new, name in names.items()}
    kept = torch.isin(old["student.prior.cluster"], torch.tensor(held, dtype=torch.int64))  # not a removed expert's
    weights |= {name: tensor[kept] for name, tensor in old.items() if name.startswith("student.prior.")}

    tensors = {f"weights/{name}": tensor for name, tensor in weights.items()}
    tensors |= {name: tensor for name, tensor in saved.items() if name.startswith("signatures/")}
    return tensors | {new: saved[name] for name, new in _optimiser_names(saved).items()}
