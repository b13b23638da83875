"""Chemprop (Heid et al., 2024) through its command line, with its defaults but for the epochs.

It keeps the epoch that validates best, and standardises the targets itself.
"""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from torch import Tensor

from benchmarks.defaults.loop import Run
from benchmarks.defaults.tasks import Splits, Task

PILOT_EPOCHS = 3, 13
"""Two short runs tell an epoch's time from that of the start, which is not counted."""


def fit(program: Path, task: Task, splits: Splits, seed: int, seconds: float) -> Run:
    """Return the scores of as many epochs as take so many ``seconds`` of CPU time."""
    with TemporaryDirectory() as folder:
        write_table(splits, table := Path(folder) / "molecules.csv")
        few, more = PILOT_EPOCHS
        short, long = (train(program, table, epochs, seed)[1] for epochs in PILOT_EPOCHS)
        per_epoch = (long - short) / (more - few)
        epochs = max(few, round(seconds / per_epoch))
        predictions, total = train(program, table, epochs, seed)
    truths = [torch.cat([data.y for data in split]) for split in splits[1:]]
    scores = map(task.score.measure, predictions.split(list(map(len, truths))), truths)
    return Run(*scores, total - (short - few * per_epoch), epochs)


def write_table(splits: Splits, path: Path) -> None:
    """Chemprop predicts only what it tests, so the validation molecules are tested too."""
    training, validation, test = splits
    parts = {"train": training, "val": validation, "test": [*validation, *test]}
    rows = [
        {"smiles": data.smiles, "split": name}
        | {f"y{column}": y for column, y in enumerate(data.y[0].tolist())}
        for name, part in parts.items()
        for data in part
    ]
    pd.DataFrame(rows).to_csv(path, index=False)


def train(program: Path, table: Path, epochs: int, seed: int) -> tuple[Tensor, float]:
    """Return the predictions for the tested rows, and the CPU time of the whole command."""
    with TemporaryDirectory() as out:
        options = {"data-path": table, "output-dir": out, "splits-column": "split"}
        options |= {"epochs": epochs, "pytorch-seed": seed, "accelerator": "cpu"}
        command = [program, "train", *(f"--{name}={value}" for name, value in options.items())]
        before = _time_of_children()
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"Chemprop failed:\n{result.stderr[-2000:]}")
        predictions = pd.read_csv(Path(out) / "model_0" / "test_predictions.csv")
    return torch.tensor(predictions.iloc[:, 1:].to_numpy()).float(), _time_of_children() - before


def _time_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
