"""The loop of all models but Chemprop: AdamW, with a rate that falls along a cosine.

It has no warm-up, clips no gradient and averages no weights. Validation data chooses the epoch.
"""

import argparse
from copy import deepcopy
from itertools import count
from math import cos, pi
from time import process_time
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from benchmarks.defaults.models import build
from benchmarks.defaults.tasks import ACCURACY, Splits, Task

BATCH_SIZE = 32


class Run(NamedTuple):
    validation: float
    test: float
    seconds: float
    """Of CPU time, for training and validation."""
    epochs: int


def predict(model: Module, data: Batch) -> Tensor:
    return model(data)[data.mask] if "mask" in data else model(data)


def fit(name: str, task: Task, splits: Splits, args: argparse.Namespace) -> Run:
    """Return the scores of one run of the model of that name."""
    y = torch.cat([data.y for data in splits[0]])
    unit, centre = torch.std_mean(y, 0) if task.standardises else (1, 0)
    outputs = int(y.max()) + 1 if task.score is ACCURACY else y.size(1)
    model = build(name, task, splits[0][0], outputs, args)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    loader = DataLoader(splits[0], min(BATCH_SIZE, len(splits[0])), shuffle=True, drop_last=True)
    validation, test = (list(DataLoader(split, 4 * BATCH_SIZE)) for split in splits[1:])

    @torch.no_grad()
    def evaluate(batches: list[Batch]) -> float:
        out = torch.cat([predict(model.eval(), data) for data in batches]) * unit + centre
        return task.score.measure(out, torch.cat([data.y for data in batches]))

    def progress(epochs: float) -> float:
        return (
            (process_time() - start) / 60 / task.minutes if task.minutes else epochs / task.epochs
        )

    start, best, weights = process_time(), None, None
    for epoch in count(1):
        model.train()
        for step, data in enumerate(loader):
            if (done := progress(epoch - 1 + step / len(loader))) >= 1:
                break
            optimizer.param_groups[0]["lr"] = args.lr * (1 + cos(pi * done)) / 2
            optimizer.zero_grad()
            truth = (data.y - centre) / unit if task.standardises else data.y
            task.score.loss(predict(model, data), truth).backward()
            optimizer.step()
        score = evaluate(validation)
        if best is None or task.score.best(best, score) != best:
            best, weights = score, deepcopy(model.state_dict())
        if progress(epoch) >= 1:
            break
    seconds = process_time() - start
    model.load_state_dict(weights)
    return Run(best, evaluate(test), seconds, epoch)
