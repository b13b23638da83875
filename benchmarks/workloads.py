"""Seeded random graphs with the sizes of well-known data sets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

PAPER = [5, 10] * 16
"""Keriven and Peyré's sizes."""

MEDIUM = [50, 56, 61, 67, 73, 79, 84, 90]


def molecules(count: int, seed: int = 0) -> list[int]:
    """ZINC's sizes: 9 to 37 nodes, 23 on average."""
    return (
        np.random.default_rng(seed)
        .normal(23.2, 4.5, count)
        .round()
        .clip(9, 37)
        .astype(int)
        .tolist()
    )


def proteins(count: int, seed: int = 0) -> list[int]:
    """A log-normal fit to the sizes of PROTEINS: 4 to 620 nodes, with a median of 26."""
    sizes = np.random.default_rng(seed).lognormal(3.29, 0.84, count)
    return sizes.round().clip(4, 620).astype(int).tolist()


def synthetic_molecules(sizes: Sequence[int], seed: int = 0) -> list[Data]:
    """Branched chains with rings of five or six, in ZINC's format and with about its bonds."""
    rng, graphs = np.random.default_rng(seed), []
    for n in sizes:
        bonds = {(max(i - 1 - (rng.random() < 0.3), 0), i) for i in range(1, n)}
        bonds |= {(i - int(rng.integers(5, 7)), i) for i in range(6, n, 7)}
        ends = torch.tensor(sorted(bonds), dtype=torch.long).view(-1, 2).T
        kinds = torch.tensor(rng.integers(1, 4, len(bonds)))
        atoms = torch.tensor(rng.integers(0, 28, (n, 1)))
        graphs.append(Data(atoms, torch.cat([ends, ends.flip(0)], dim=1), kinds.repeat(2)))
    return graphs


def dense_graphs(sizes: Sequence[int], channels: int) -> list[Tensor]:
    return [torch.randn(n, n, channels) for n in sizes]


def sparse_batch(sizes: Sequence[int], channels: int) -> Batch:
    """Undirected graphs of mean degree 2, as in molecules."""
    graphs = []
    for n in sizes:
        edges = torch.randint(n, (2, n))
        graphs.append(Data(torch.randn(n, channels), torch.cat([edges, edges.flip(0)], dim=1)))
    return Batch.from_data_list(graphs)
