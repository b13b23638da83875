"""The paper's data set, as batches of one size."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Batch

from pyg_univgnn import GraphTensor
from pyg_univgnn.datasets import KerivenPeyreDataset

SIZES = (5, 10)
TARGETS = {"invariant": "diameter", "equivariant": "eccentricity"}


class Stack(NamedTuple):
    """Graphs of one size. Collating them anew for each step would take longer than the step."""

    weights: Tensor
    """``[graphs, n, n, 1]``"""
    targets: Tensor
    """``[graphs, 1 or n, 1]``"""

    def batches(self, chosen: Tensor, batch_size: int) -> Iterator[tuple[GraphTensor, Tensor]]:
        for part in chosen.to(self.weights.device).split(batch_size):
            places = _places(len(part), self.weights.size(1), self.weights.device)
            weights = self.weights[part].flatten()[places.values.long()]
            yield places.with_values(weights), self.targets[part]


@lru_cache(maxsize=8)
def load(
    task: str, split: str, sizes: tuple[int, ...], num_graphs: int, seed: int, device: str
) -> list[Stack]:
    dataset = KerivenPeyreDataset(
        num_graphs, sizes=sizes, target=TARGETS[task], split=split, seed=seed
    )
    stacks = []
    for turn in range(len(sizes)):
        data = Batch.from_data_list(list(dataset[turn :: len(sizes)])).to(device)
        dense = GraphTensor.from_pyg(
            None, data.edge_index, batch=data.batch, edge_weight=data.edge_weight
        )
        stacks.append(Stack(dense.to_padded()[0], data.y.view(data.num_graphs, -1, 1)))
    return stacks


@cache
def _places(count: int, n: int, device: torch.device) -> GraphTensor:
    """Each entry's place in a stack. Batches made from it share its index tables."""
    places = torch.arange(count * n * n, dtype=torch.float32, device=device)
    return GraphTensor.from_list(places.view(count, n, n, 1).unbind())
