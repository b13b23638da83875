"""Train the networks of one task, order and seed, an epoch at a time, from file to file."""

import os
import time
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.experiments.paper_experiment.graphs import SIZES, Stack, load
from benchmarks.experiments.paper_experiment.networks import side_by_side
from pyg_univgnn.nn import UniversalLayer

BATCH_SIZE = 14
UNSEEN_SIZES = {"test_7_nodes": 7, "test_15_nodes": 15}
ERRORS = ("train", "test", *UNSEEN_SIZES)


@dataclass(frozen=True)
class Run:
    """Everything that decides a result, and so the name of its checkpoint."""

    task: str
    order: int
    normalisation: str
    schedule: str
    widths: tuple[int, ...]
    graphs: int
    epochs: int
    seed: int

    def path(self, folder: Path) -> Path:
        return folder / (
            f"{self.task}-k{self.order}-{self.normalisation}-{self.schedule}"
            f"-w{'_'.join(map(str, self.widths))}-g{self.graphs}-e{self.epochs}-s{self.seed}.pt"
        )

    def state(self, folder: Path) -> dict[str, Any]:
        """``epoch`` counts those done. After the last there are ``errors``."""
        if not self.path(folder).exists():
            return {"epoch": 0, "seconds": 0.0}
        return torch.load(self.path(folder), map_location="cpu", weights_only=True)


def learning_rate(run: Run, epoch: int) -> float:
    """The steps are those of the paper's code, and do depend on the order."""
    return 1e-3 * (0.1 * run.order) ** (epoch // 24 if run.schedule == "steps" else 0)


def train_epoch(
    layer: UniversalLayer, optimizer: torch.optim.Optimizer, stacks: list[Stack], key: list[int]
) -> None:
    """As in the paper's code, a batch has one size, and the sizes take turns."""
    random = np.random.RandomState(np.random.MT19937(key))
    by_size = [
        stack.batches(torch.from_numpy(random.permutation(len(stack.weights))), BATCH_SIZE)
        for stack in stacks
    ]
    for graphs, targets in filter(None, chain.from_iterable(zip_longest(*by_size))):
        optimizer.zero_grad()
        _squared_errors(layer(graphs).values, targets).sum().backward()
        optimizer.step()


def advance(run: Run, folder: Path, device: str) -> int:
    """Train one more epoch and save it, with the errors if it is the last. Returns epochs done."""
    start, state = time.process_time(), run.state(folder)
    layer = side_by_side(run.task, run.order, run.normalisation, run.widths, run.seed, device)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    if epoch := state["epoch"]:
        layer.load_state_dict(state["layer"])
        optimizer.load_state_dict(state["optimizer"])
    optimizer.param_groups[0]["lr"] = learning_rate(run, epoch)
    stacks = load(run.task, "train", SIZES, run.graphs, run.seed, device)
    train_epoch(layer, optimizer, stacks, [run.seed, epoch])
    state.update(epoch=epoch + 1, layer=layer.state_dict(), optimizer=optimizer.state_dict())
    if state["epoch"] == run.epochs:
        state["errors"] = _evaluate(run, layer, stacks, device)
    state["seconds"] += time.process_time() - start
    # An interruption leaves the old file or the new one, never a part of it.
    draft = run.path(folder).with_suffix(f".{os.getpid()}.tmp")
    torch.save(state, draft)
    draft.replace(run.path(folder))
    return state["epoch"]


@torch.no_grad()
def _evaluate(
    run: Run, layer: UniversalLayer, train: list[Stack], device: str
) -> dict[str, list[float]]:
    """For each set of graphs, the error of each width, and last that of the training mean."""
    sets = {"train": train, "test": load(run.task, "test", SIZES, run.graphs, run.seed, device)}
    for name, n in UNSEEN_SIZES.items():
        sets[name] = load(run.task, "test", (n,), run.graphs // 2, run.seed, device)
    mean = torch.cat([stack.targets.flatten() for stack in train]).mean()
    errors = {}
    for name, stacks in sets.items():
        batches = (each.batches(torch.arange(len(each.weights)), 100) for each in stacks)
        by_graph = []
        for graphs, targets in chain.from_iterable(batches):
            outputs = layer(graphs).values
            outputs = torch.cat([outputs, mean.expand(len(outputs), 1)], dim=1)
            by_graph.append(_squared_errors(outputs, targets))
        errors[name] = torch.cat(by_graph).double().mean(0).tolist()
    return errors


def _squared_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """``[graphs, networks]``, summed over a graph's nodes if they are the targets."""
    return (outputs.unflatten(0, (len(targets), -1)) - targets).square().sum(1)
