"""The data sets, their splits, and how each is scored. Only QM8's targets are standardised."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss
from torch_geometric.data import Data
from torch_geometric.datasets import ZINC, MoleculeNet

from benchmarks.recipes import graphs, nodes
from benchmarks.recipes.loop import accuracy, auc
from examples.molecules.moleculenet import encode, split_by_scaffold
from pyg_univgnn.nn import Categories

Splits = Sequence[Sequence[Data]]
"""The graphs that train, validate and test. One with a ``mask`` counts only at those nodes."""

SMILES = Categories.of_atoms(), Categories.of_bonds()
QM8_TARGETS = [f"{a}-{b}" for b in ("CC2", "PBE0", "CAM") for a in ("E1", "E2", "f1", "f2")]


class Score(NamedTuple):
    name: str
    loss: Callable[[Tensor, Tensor], Tensor]
    measure: Callable[[Tensor, Tensor], float]
    best: Callable[..., object]
    digits: int


RMSE = Score("RMSE", mse_loss, lambda out, y: mse_loss(out, y).sqrt().item(), min, 3)
MAE = Score("MAE", l1_loss, lambda out, y: l1_loss(out, y).item(), min, 4)
SHARE = Score("MSE / variance", mse_loss, lambda a, y: (mse_loss(a, y) / y.var()).item(), min, 4)
AUC = Score("AUC", binary_cross_entropy_with_logits, auc, max, 1)
ACCURACY = Score("accuracy", cross_entropy, accuracy, max, 1)


class Task(NamedTuple):
    load: Callable[[int], Splits]
    """Takes the seed, on which some splits depend."""
    score: Score
    baselines: tuple[str, ...] = ("GINE",)
    level: str = "graph"
    categories: tuple[Categories, Categories] | None = None
    """Those of the nodes and the edges, if their features are integers."""
    epochs: int = 0
    minutes: float = 0
    """Of CPU time, in the place of a number of epochs."""
    seeds: int = 3
    standardises: bool = False


@cache
def by_scaffold(root: Path, name: str, seed: int) -> Splits:
    return split_by_scaffold(MoleculeNet(str(root / "MoleculeNet"), name))


def at_random(whole: Sequence[Data], held_out: float, seed: int) -> Splits:
    """Return the splits in which that share validates, and as much tests."""
    order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(seed))
    shuffled, size = [whole[place] for place in order], int(held_out * len(whole))
    return shuffled[2 * size :], shuffled[:size], shuffled[size : 2 * size]


def qm8(root: Path, seed: int) -> Splits:
    """Four of the file's names stand over two columns each, and pandas gives them to the first."""
    table = pd.read_csv(root / "qm8.csv.gz")
    targets = torch.tensor(table[QM8_TARGETS].to_numpy(), dtype=torch.float32).split(1)
    return at_random(list(map(encode, table["smiles"], targets)), 0.1, seed)


def zinc(root: Path, seed: int) -> Splits:
    splits = (ZINC(str(root / "ZINC"), True, split) for split in ("train", "val", "test"))
    return [[data.update({"y": data.y.view(1, 1)}) for data in split] for split in splits]


def proteins(root: Path, seed: int) -> Splits:
    return at_random(graphs.tu_set(root, "PROTEINS"), 0.2, seed)


def cora(root: Path, seed: int) -> Splits:
    data = nodes.citations(root)
    masks = data.train_mask, data.val_mask, data.test_mask
    return [[Data(data.x, data.edge_index, y=data.y[mask], mask=mask)] for mask in masks]


def minesweeper(root: Path, seed: int) -> Splits:
    """The seed picks one of the graph's ten splits."""
    data = nodes.heterophilous(root, "Minesweeper")
    masks = [each[:, seed % 10] for each in (data.train_mask, data.val_mask, data.test_mask)]
    return [[Data(data.x, data.edge_index, y=data.y[m, None].float(), mask=m)] for m in masks]


def triangles(scale: float, shift: float, seed: int) -> Splits:
    whole = graphs.regular_graphs(scale, shift)
    return whole[:160], whole[160:260], whole[260:]


def find_tasks(root: Path) -> dict[str, Task]:
    def molecules(name: str, score: Score, *baselines: str, epochs: int) -> Task:
        load = partial(by_scaffold, root, name)
        return Task(load, score, baselines, categories=SMILES, epochs=epochs)

    long = {"score": MAE, "seeds": 1}
    tasks = {
        "esol": molecules("ESOL", RMSE, "GINE", "Chemprop", epochs=60),
        "lipo": molecules("Lipo", RMSE, "GINE", "Chemprop", epochs=60),
        "bbbp": molecules("BBBP", AUC, "GINE", epochs=30),
        "proteins": Task(partial(proteins, root), ACCURACY, epochs=20, seeds=10),
        "cora": Task(partial(cora, root), ACCURACY, ("GCN", "GINE"), "node", epochs=200),
        "minesweeper": Task(partial(minesweeper, root), AUC, ("GCN", "GINE"), "node", epochs=200),
        "qm8": Task(
            partial(qm8, root),
            baselines=("Chemprop",),
            categories=SMILES,
            minutes=30,
            standardises=True,
            **long,
        ),
        "zinc": Task(
            partial(zinc, root), categories=(Categories(28), Categories(4)), minutes=10, **long
        ),
    }
    for name, scale, shift in ("y", 1, 0), ("10y", 10, 0), ("y+10", 1, 10):
        load = partial(triangles, scale, shift)
        tasks[f"triangles-{name}"] = Task(load, SHARE, baselines=(), level="node", epochs=100)
    return tasks
