"""Recognition on a frozen backbone, beside other heads on the same features. Accuracies are percentages."""

import tempfile
from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from bench.protocols.common import PACS_DOMAINS, Trial, accuracy, data_path
from bench.ranpac import RanPac
from fastlife.data import Images, scenarios
from fastlife.data.images import join
from fastlife.evaluation import evaluate
from fastlife_export import Runtime
from fastlife_export.inputs import folder_images


def _learner(trial: Trial):
    return trial.learner("gaussian", backbone="small")


def _embedded(trial: Trial, name: str) -> list[Images]:
    """The training and the test split. With `brief`, the backbone runs in bfloat16."""
    reading = _learner(trial).reading
    with torch.autocast(torch.device(trial.device).type, torch.bfloat16, trial.brief):
        return [join(reading.batches(data_path(name), True, split), name) for split in ("train", "test")]


def _taught(trial: Trial, tasks: list[Images]):
    learner = _learner(trial)
    for number, task in enumerate(tasks):
        learner.learn(task, True, name=f"task {number}")
    return learner


def _in_tasks(images: Images, count: int) -> list[Images]:
    return [scenarios.only(images, part.tolist()) for part in np.array_split(sorted(set(images.labels)), count)]


def _logistic_regression(x: np.ndarray, y: np.ndarray) -> LogisticRegression:
    """Its penalty is chosen on a fifth of up to 10,000 training images."""
    rows = np.random.default_rng(0).permutation(len(x))[:10_000]
    held_out, rest = np.split(rows, [len(rows) // 5])

    def model(c: float) -> LogisticRegression:
        return LogisticRegression(alpha=1 / c, max_iter=300)

    c = max((3, 30, 300), key=lambda own: model(own).fit(x[rest], y[rest]).score(x[held_out], y[held_out]))
    return model(c * min(1, len(rest) / len(x) * 1.25)).fit(x, y)


def _compared(learner, train: Images, test: Images) -> dict:
    index = {label: number for number, label in enumerate(learner.labels)}
    y, truth = (np.array([index[label] for label in images.labels]) for images in (train, test))
    ranpac = RanPac(torch.from_numpy(train.features), torch.from_numpy(y))
    centre = train.features.mean(0)
    confidence, guess = learner.probabilities(test).max(1)
    gaps = torch.zeros(10).index_add_(
        0, (10 * confidence).long().clamp(max=9), confidence - (guess == torch.from_numpy(truth)).float()
    )
    return {
        "accuracy": accuracy(learner, test),
        "logistic_regression": 100
        * _logistic_regression(train.features - centre, y).score(test.features - centre, truth),
        "ranpac": 100 * float((ranpac(torch.from_numpy(test.features)).numpy() == truth).mean()),
        "calibration_error": float(gaps.abs().sum() / len(test)),
        "unknown": 100 * float((learner.score(test) > learner.threshold).float().mean()),
    }


def _auroc(learner, test: Images, known: list) -> float:
    return roc_auc_score([label not in known for label in test.labels], learner.score(test))


def _closeness(trial: Trial, train: Images, test: Images) -> dict:
    """The mean loss of recall, in points, of the classes that a later task came close to, and of the others."""
    learner, before, losses = _learner(trial), {}, {True: [], False: []}
    for task in _in_tasks(train, 10):
        close = {label for entry in learner.learn(task, True)["classes"] for label in entry.get("close_to", [])}
        recall = {
            name: own["recall"]
            for name, own in evaluate(learner, scenarios.only(test, learner.labels))["classes"].items()
        }
        for label, earlier in before.items():
            losses[label in close].append(100 * (earlier - recall[label]))
        before = recall
    return {
        "close": [len(losses[True]), float(np.mean(losses[True]))],
        "others": [len(losses[False]), float(np.mean(losses[False]))],
    }


def caltech(trial: Trial) -> dict:
    """Caltech-101 in 10 tasks and in 101; its unlearnt half; and forgetting a label."""
    train, test = _embedded(trial, "photos/caltech101")
    learner = _taught(trial, _in_tasks(train, 10))
    result = _compared(learner, train, test)
    result["in_101_tasks"] = accuracy(_taught(trial, _in_tasks(train, 101)), test)
    half = learner.labels[:50]
    result["auroc"] = _auroc(_taught(trial, [scenarios.only(train, half)]), test, half)
    result["auroc_without_labels"] = _auroc(_taught_without_labels(trial, scenarios.only(train, half)), test, half)
    blanks = np.stack([np.full((64, 64, 3), value, np.uint8) for value in (0, 128, 255)])
    result["blank_scores"] = (learner.score(blanks) / learner.threshold).tolist()
    result["recall_lost"] = _closeness(trial, train, test)
    learner.forget(label="chair")
    never = _taught(trial, [scenarios.only(train, learner.labels)])
    return result | {
        "agreement_after_forgetting": 100 * float(np.mean(np.array(learner.predict(test)) == never.predict(test)))
    }


def _taught_without_labels(trial: Trial, images: Images):
    learner = _learner(trial)
    learner.learn(replace(images, labels=None))
    return learner


def pacs(trial: Trial) -> dict:
    """PACS's four domains in turn."""
    trains, tests = zip(*(_embedded(trial, f"photos/pacs/{domain}") for domain in PACS_DOMAINS), strict=True)
    learner = _taught(trial, trains)
    blanks = np.stack([np.full((64, 64, 3), value, np.uint8) for value in (0, 128, 255)])
    return _compared(learner, join(trains), join(tests)) | {
        "blank_scores": (learner.score(blanks) / learner.threshold).tolist()
    }


def cifar100(trial: Trial) -> dict:
    """The whole of CIFAR-100 in 10 tasks."""
    train, test = _embedded(trial, "cifar100")
    return _compared(_taught(trial, _in_tasks(train, 10)), train, test)


def exported(trial: Trial) -> dict:
    """Caltech-101 through the runtime, in float32 and int8."""
    learner, source, result = _learner(trial), data_path("photos/caltech101"), {}
    learner.learn(source, True)
    truth = [file.parent.name for file in folder_images(source)]
    for kind in "float32", "int8":
        with tempfile.TemporaryDirectory() as folder:
            measured = learner.export(folder, kind == "int8")[kind]
            result[kind] = measured | {
                "accuracy": 100 * float(np.mean(np.array(Runtime(folder).predict(source)) == truth))
            }
    return result
