"""Avalanche's generative replay on Split MNIST. Run it in an environment of its own, with avalanche-lib installed.

python bench/avalanche_replay.py FOLDER_OF_MNIST_IDX_FILES
"""

import gzip
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import SimpleMLP
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.supervised import GenerativeReplay


def read(prefix: str) -> torch.utils.data.TensorDataset:
    files = (Path(sys.argv[1], f"{prefix}-{name}-ubyte.gz") for name in ("images-idx3", "labels-idx1"))
    x, y = (
        np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=skip)
        for file, skip in zip(files, (16, 8), strict=True)
    )
    dataset = torch.utils.data.TensorDataset(torch.tensor(x).view(-1, 1, 28, 28) / 255, torch.tensor(y).long())
    dataset.targets = y.tolist()
    return dataset


torch.manual_seed(0)
train, test = read("train"), read("t10k")
benchmark = nc_benchmark(train, test, 5, task_labels=False, shuffle=False)
model = SimpleMLP(num_classes=10)
strategy = GenerativeReplay(
    model,
    torch.optim.Adam(model.parameters(), 1e-3),
    torch.nn.CrossEntropyLoss(),
    train_mb_size=100,
    train_epochs=10,
    evaluator=EvaluationPlugin(loggers=[]),
    increasing_replay_size=True,
)
start = time.perf_counter()
for experience in benchmark.train_stream:
    strategy.train(experience)
minutes = (time.perf_counter() - start) / 60
accuracy = 100 * float((model.eval()(test.tensors[0]).argmax(1) == test.tensors[1]).float().mean())
print(
    json.dumps({"protocol": "avalanche", "threads": torch.get_num_threads(), "minutes": minutes, "accuracy": accuracy})
)
