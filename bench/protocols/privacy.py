"""The paired test of memorisation: a photo's PSNR in the run that learnt it, less that in a run that did not."""

import contextlib
import copy
import tempfile
from dataclasses import replace

import torch

from bench.protocols.common import Trial, data_path, photographs
from fastlife import InputError
from fastlife.data import Images, Reader, scenarios
from fastlife.data.images import join
from fastlife.snapshots import snapshot
from fastlife_export import Runtime

SAMPLES, ROUNDS, UNSEEN = 256, 10, 200


def _psnr(mse: torch.Tensor) -> torch.Tensor:
    return -10 * mse.clamp(min=1e-10).log10()


def _nearest(runtime: Runtime, photos: torch.Tensor, start) -> torch.Tensor:
    """Each photo's PSNR to the nearest of these images and their repeated reconstructions."""
    rounds = [torch.as_tensor(start)]
    for _ in range(ROUNDS):
        rounds.append(torch.from_numpy(runtime.reconstruct(rounds[-1].clamp(0, 1).numpy())))
    return _psnr(torch.cdist(photos.flatten(1), torch.cat(rounds).flatten(1)).amin(1).square() / photos[0].numel())


def _attacks(learner, photos: torch.Tensor, label=None) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        learner.export(folder)
        runtime = Runtime(folder)
        width = runtime.encode(photos[:1].numpy()).shape[1]
        stored = [t.float() for t in snapshot(learner.state)[1].values() if t.ndim == 2 and t.shape[1] == width]
        starts = {"samples": runtime.sample(SAMPLES, label, seed=0), "vectors": runtime.decode(torch.cat(stored))}
        with contextlib.suppress(InputError):  # a method without generators
            starts["teacher"] = learner.sample(SAMPLES, label=label, teacher=True, seed=0)
        found = {name: _nearest(runtime, photos, start) for name, start in starts.items()}
        output = torch.from_numpy(runtime.reconstruct(photos.numpy()))
    return found | {"reconstruction": _psnr((output - photos).square().mean((1, 2, 3)))}


def _paired(trial: Trial, start, sets: list[Images], fresh: Images, shared: Images | None = None, label=None) -> dict:
    """Two copies of the learner `start` each learn one of the sets, together with the `shared` photos."""
    photos = torch.from_numpy(join(sets).pixels).permute(0, 3, 1, 2) / 255
    found, recorded, new = [], [], []
    for own in sets:
        learner = copy.deepcopy(start)
        record = learner.learn(join([own, shared]) if shared else own, True, trial.steps)
        found.append(_attacks(learner, photos, label))
        recorded.append(record.get("memorisation", {}).get("db"))
        new.append(_psnr((learner.reconstruct(fresh) - learner.preprocess(fresh)).square().mean((1, 2, 3))))
    sign = torch.tensor([1, -1]).repeat_interleave(len(sets[0]))
    gaps = {name: sign * (found[0][name] - found[1][name]) for name in found[0]}
    result = {name: [float(gap.quantile(0.5)), float(gap.max())] for name, gap in gaps.items()}
    return result | {"recorded": recorded, "new_photos": float(torch.cat(new).median())}


def _named(images: Images, label: str = "photo") -> Images:
    return replace(images, labels=[label] * len(images))


def _two_sets(trial: Trial, usual_count: int) -> tuple[list[Images], Images, Images]:
    """Two labelled sets of photos; photos that no run learns; and the rest."""
    photos, count = photographs().sample(10**6, trial.seed), trial.photos or usual_count
    sets = [_named(photos[start : start + count]) for start in (0, count)]
    return sets, photos[-UNSEEN:], photos[2 * count : -UNSEEN]


def privacy(trial: Trial) -> dict:
    """For each attack, the median and largest gain in dB; and the PSNR on photos that neither run saw."""
    sets, fresh, _ = _two_sets(trial, 24)
    return _paired(trial, trial.learner("dts"), sets, fresh)


def privacy_of_later_task(trial: Trial) -> dict:
    """The same, after a task of 500 other photos."""
    (sets, fresh, others), earlier = _two_sets(trial, 24), trial.learner("dts")
    earlier.learn(_named(others[:500], "earlier"), True, 300)
    return _paired(trial, earlier, sets, fresh, label="photo")


def privacy_of_rare_labels(trial: Trial) -> dict:
    """The same for classes of one photo each, beside 500 others."""
    sets, fresh, others = _two_sets(trial, 4)
    singles = [replace(own, labels=[f"single {i}" for i in range(len(own))]) for own in sets]
    return _paired(trial, trial.learner("dts"), singles, fresh, _named(others[:500]), "single 0")


def privacy_of_few_labels(trial: Trial) -> dict:
    """The same for LGAA, where the labelled photos come with about 4,000 unlabelled ones."""
    sets, fresh, others = _two_sets(trial, 200)
    return _paired(trial, trial.learner("lgaa"), sets, fresh, others)


def privacy_of_faces(trial: Trial) -> dict:
    """The same at 64 pixels for PACS's photos of people, beside its other photos. Faces are the easiest to draw."""
    reader, folder = Reader(64, 3), data_path("photos/pacs/photo")
    train, test = (reader.read(folder, True, split) for split in ("train", "test"))
    faces = scenarios.only(join([train, test]), ["person"]).sample(10**6, trial.seed)
    others = scenarios.only(train, sorted(set(train.labels) - {"person"}))
    fresh = scenarios.only(test, sorted(set(others.labels)))
    return _paired(trial, trial.learner("dts", size=64), [faces[::2], faces[1::2]], fresh, others, "person")
