"""The paired test of memorisation: a photo's PSNR in the run that learnt it, less that in a run that did not."""

import contextlib
import copy
import tempfile
from dataclasses import replace

import torch

from bench.protocols.common import Trial, photographs
from fastlife import InputError
from fastlife.data import Images
from fastlife.data.images import join
from fastlife.snapshots import snapshot
from fastlife_export import Runtime

SAMPLES, ROUNDS = 256, 10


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


def privacy_of_few_labels(trial: Trial) -> dict:
    """The same for LGAA, where 200 labelled photos come with about 4,000 unlabelled ones."""
    photos = photographs().sample(10**6, trial.seed)
    sets = [replace(photos[start : start + 200], labels=["photo"] * 200) for start in (0, 200)]
    return _paired(trial, trial.learner("lgaa"), sets, photos[-100:], photos[400:-100])


def privacy(trial: Trial) -> dict:
    """For each attack, the median and largest gain in dB; and the PSNR on photos that neither run saw."""
    photos = photographs().sample(10**6, trial.seed)
    fresh, result = photos[-200:], {}

    def named(images: Images, label: str) -> Images:
        return replace(images, labels=[label] * len(images))

    def halves(count: int) -> list[Images]:
        return [named(photos[start : start + count], "photo") for start in (0, count)]

    for count in (24,) if trial.brief else (4, 24, 200, 2000):
        result[f"first, {count}"] = _paired(trial, trial.learner("dts"), halves(count), fresh)
    if trial.brief:
        return result
    earlier = trial.learner("dts")
    earlier.learn(trial.data("fashion-mnist")[0][:4000], True, 300)
    result["later, 24"] = _paired(trial, earlier, halves(24), fresh)
    singles = [replace(half, labels=[f"single {i}" for i in range(4)]) for half in halves(4)]
    result["classes of one"] = _paired(
        trial, trial.learner("dts"), singles, fresh, named(photos[8:508], "photo"), "single 0"
    )
    return result
