"""Which images of a folder or an archive belong to a split, and which folders are their classes."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from . import naming
from .errors import InputError, listed
from .folders import Listing, composed, is_image

MAX_DEPTH = 100
MASK_FILE = re.compile(r"(.+)[_.-](?:mask|gt|seg|segmentation)(?:[_-]?\d+)?\.\w+", re.IGNORECASE)
log = logging.getLogger("fastlife")


@dataclass
class Folder:
    """A folder with images somewhere below it."""

    path: Path
    images: list[str] = field(default_factory=list)  # its own, by their names in the listing
    folders: dict[str, "Folder"] = field(default_factory=dict)


@dataclass
class Layout:
    classes: dict[str, str | None] = field(default_factory=dict)  # the images to read, in order, each with its class
    inner_sets: list[Path] = field(default_factory=list)  # would-be classes that have splits and classes of their own


def arrange(listing: Listing, split: str) -> Layout:
    images = [name for name in listing.names if is_image(name)]
    others = sorted(name for name in listing.names if not is_image(name))
    if not images:
        raise InputError(_nothing_found(listing.path, others + listing.passed_over))
    if others:
        log.info("%s: left out %d files that are not images, such as %s", listing.path, len(others), others[0])
    layout = Layout()
    _visit(_tree(listing.path, images), None, split, layout)
    layout.classes = {name: layout.classes[name] for name in sorted(layout.classes, key=composed)}
    return layout


def _nothing_found(path: Path, passed_over: list[str]) -> str:
    if not passed_over:
        return f"{path} holds no images"
    return (
        f"{path} holds no images, and these were passed over: {listed(passed_over)}; "
        "convert them to pictures such as PNG, or name a zip, tar, .npy or .npz file itself"
    )


def _tree(path: Path, images: list[str]) -> Folder:
    by_folder = defaultdict(list)
    for name in images:
        by_folder[name.rpartition("/")[0]].append(name)
    root = Folder(path)
    for place, names in sorted(by_folder.items()):
        parts = place.split("/") if place else []
        if len(parts) > MAX_DEPTH:
            raise InputError(f"{path} has folders over {MAX_DEPTH} levels deep; move the images up")
        folder = root
        for part in parts:
            if part not in folder.folders:
                folder.folders[part] = Folder(folder.path / part)
            folder = folder.folders[part]
        folder.images = names
    return root


def _visit(folder: Folder, label: str | None, split: str, layout: Layout) -> None:
    """Adds the images below `folder`. `label` is the class that it lies in, if any."""
    children = _without_mask_folders(folder)
    splits = _splits(children, label)
    if splits:
        chosen = _chosen(folder, splits, split)
        strays = [name for name in children if name not in splits] + folder.images
        if strays:
            log.warning("%s: left out %s, which is in no split", folder.path, listed(strays))
        if label is not None and chosen.folders:
            layout.inner_sets.append(folder.path)
        _visit(chosen, label, split, layout)
        return
    layout.classes.update(dict.fromkeys(_without_mask_files(folder), label))
    for name, child in children.items():
        if split == "train" and (naming.plain_split(name) in ("val", "test") or naming.says_masks(name)):
            log.warning("%s is read with the rest; move it away if it holds test images or masks", child.path)
        if label is None and len(children) == 1 and _is_wrapper(child, folder):
            log.info("%s is taken for a wrapper, not a class", child.path)
            _visit(child, None, split, layout)
        else:
            _visit(child, label or name, split, layout)


def _is_wrapper(only: Folder, parent: Folder) -> bool:
    """A lone folder is a class, unless the classes or splits are further down."""
    if naming.says_images(only.path.name):
        return True
    if only.folders and only.path.name == parent.path.name.partition(".")[0]:  # as in pets.zip, or pets/pets
        return True
    while len(only.folders) == 1:
        (only,) = only.folders.values()
        if naming.plain_split(only.path.name):
            return True
    return len(only.folders) > 1


def _splits(children: dict[str, Folder], label: str | None) -> dict[str, str]:
    """The split of each folder that is one. A `train` beside `car` and `bus` is a class."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name in children:
        split = naming.split_of(name)
        if split:
            alike[" ".join(naming.subject(name))][name] = split
    found = {}
    for group in alike.values():
        if len(set(group.values())) > 1:
            found.update(group)
    plain = alike[""]
    if found:
        return found | plain
    if not plain or label is not None:
        return {}
    others = [child for name, child in children.items() if name not in plain]
    if not others:
        return plain
    deeper = [children[name] for name in plain if children[name].folders]
    if deeper and not any(other.folders for other in others):
        raise InputError(
            f"{deeper[0].path} looks like a split, but {others[0].path} beside it like a class; "
            f"name the folder to use, such as {deeper[0].path}, or move it away"
        )
    return {}


def _chosen(folder: Folder, splits: dict[str, str], wanted: str) -> Folder:
    usable = naming.PREFERRED[wanted] if wanted == "train" else (*naming.PREFERRED[wanted], "train")
    for split in usable:
        names = [name for name in splits if splits[name] == split]
        if len(names) > 1:
            raise InputError(f"{folder.path} holds {listed(names)}; name one, such as {folder.path / names[0]}")
        if names:
            level = logging.INFO if split in naming.PREFERRED[wanted] else logging.WARNING
            log.log(level, "%s: reading %s as the %s split", folder.path, names[0], wanted)
            return folder.folders[names[0]]
    example = folder.path / next(iter(splits))
    raise InputError(
        f"{folder.path} has no training folder, only {listed(list(splits))}; to learn one, name it, such as {example}"
    )


def _without_mask_folders(folder: Folder) -> dict[str, Folder]:
    """`mask` is a class beside `no_mask`, but not beside `images` or `test`."""
    candidates = [name for name in folder.folders if naming.says_masks(name)]
    truths = [name for name in folder.folders if naming.subject(name) in naming.GROUND_TRUTH]
    rest = folder.folders.keys() - {*candidates, *truths}
    splits = [name for name in rest if naming.plain_split(name)]
    beside_images = any(map(naming.says_images, rest)) or (splits and len(splits) == len(rest))
    masks = set(truths + candidates if beside_images else truths)
    if not masks or (len(masks) == len(folder.folders) and not folder.images):
        return folder.folders
    log.warning("%s: left out the masks in %s", folder.path, listed(sorted(masks)))
    return {name: child for name, child in folder.folders.items() if name not in masks}


def _without_mask_files(folder: Folder) -> list[str]:
    """`a_mask.png` is a mask if there is a picture `a` beside it."""
    stems = {name.rpartition(".")[0] for name in folder.images}
    matches = filter(None, map(MASK_FILE.fullmatch, folder.images))
    masks = {match[0] for match in matches if match[1] in stems}
    if masks:
        log.warning("%s: left out the masks %s", folder.path, listed(sorted(masks)))
    return [name for name in folder.images if name not in masks]
