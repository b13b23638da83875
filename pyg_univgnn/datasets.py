"""The graphs of the paper's experiment."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset

from pyg_univgnn._algebra.cost import Census, Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._algebra.options import check_choice, check_count

__all__ = ["KerivenPeyreDataset"]

_SPLITS = ("train", "val", "test")
_TARGETS = ("diameter", "eccentricity")
_PAIR_BYTES, _GRAPH_BYTES = 48, 4000
"""The peak memory for each pair, in a few float64 matrices, and for each ``Data``."""

_TRIPLE_WORK = 20
"""A step of the shortest paths, in steps of a layer, whose entries stay in the cache."""


class KerivenPeyreDataset(InMemoryDataset):  # type: ignore[misc]
    r"""The weighted graphs of Figure 3 in `"Universal Invariant and Equivariant Graph Neural
    Networks" <https://arxiv.org/abs/1905.04943>`_, generated in memory.

    Each graph is drawn uniformly from ``families``: complete, star, cycle, path and wheel. As in
    the paper's code, an edge's weight is the sum of two draws of :math:`|N(0, 1)| + 0.01`; the
    paper's text has a single :math:`|N(0, 1)|`.

    A graph has ``edge_index`` and ``edge_weight`` in both directions, ``num_nodes``, its place in
    ``families`` as ``family``, and ``y``. It has no ``x``.

    Args:
        num_graphs: How many graphs. A smaller data set is the start of a larger one.
        sizes: Numbers of nodes, which the graphs take in turn.
        target: ``"eccentricity"`` gives ``y`` the shape ``[n, 1]``: each node's longest shortest
            path. ``"diameter"`` gives ``[1, 1]``: the largest of them. The graphs are the same.
        split: ``"train"``, ``"val"`` or ``"test"``: independent draws from one ``seed``.
        seed: Decides the graphs. No global random state is read or changed.
        transform: As in PyG, applied to each graph when it is read.

    >>> dataset = KerivenPeyreDataset(100, target="eccentricity")
    >>> dataset[0].y.shape, dataset[1].y.shape
    (torch.Size([5, 1]), torch.Size([10, 1]))
    """

    families = ("complete", "star", "cycle", "path", "wheel")

    def __init__(
        self,
        num_graphs: int = 14_000,
        *,
        sizes: int | Sequence[int] = (5, 10),
        target: str = "diameter",
        split: str = "train",
        seed: int = 0,
        transform: Callable[[Data], Data] | None = None,
    ) -> None:
        super().__init__(None, transform)
        num_graphs = check_count("num_graphs", num_graphs, 1)
        self.sizes = _check_sizes(sizes)
        self.target = check_choice("target", target, _TARGETS)
        key = check_count("seed", seed), _SPLITS.index(check_choice("split", split, _SPLITS))
        counts = [len(range(turn, num_graphs, len(self.sizes))) for turn in range(len(self.sizes))]
        groups = [(n, count) for n, count in zip(self.sizes, counts, strict=True) if count]
        _check_size(Census(sorted(groups)))
        by_size = [
            _graphs(n, count, target, (*key, turn, n)) for turn, (n, count) in enumerate(groups)
        ]
        in_turn = chain.from_iterable(zip_longest(*by_size))
        self.data, self.slices = self.collate([graph for graph in in_turn if graph is not None])


def _check_sizes(sizes: int | Sequence[int]) -> tuple[int, ...]:
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    listed = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
    if not listed:
        raise ValueError("sizes is empty, expected at least one number of nodes")
    return tuple(check_count("a size in sizes", n, 1) for n in listed)


def _check_size(census: Census) -> None:
    memory = _PAIR_BYTES * census.rows(2) + _GRAPH_BYTES * census.rows(0)
    cost = Cost(memory, _TRIPLE_WORK * census.rows(3))
    check_cost(cost, f"generating {census}", advice="lower num_graphs or sizes")


def _graphs(n: int, count: int, target: str, key: tuple[int, ...]) -> Iterator[Data]:
    """Yield ``count`` graphs of ``n`` nodes, from the random streams of ``key``."""
    families = torch.from_numpy(_stream(*key, 0).randint(5, size=count, dtype=np.int64))
    draws = torch.from_numpy(_stream(*key, 1).standard_normal((count, n, n))).abs() + 0.01
    weights = (draws + draws.mT).to(torch.get_default_dtype()) * _adjacencies(n)[families]
    eccentricities = _distances(weights.double()).amax(2, keepdim=True).to(weights.dtype)
    targets = eccentricities.amax(1, keepdim=True) if target == "diameter" else eccentricities
    for weight, family, y in zip(weights, families, targets, strict=True):
        edge_index = weight.nonzero().t().contiguous()
        yield Data(
            edge_index=edge_index,
            edge_weight=weight[edge_index[0], edge_index[1]],
            y=y,
            family=family.view(1),
            num_nodes=n,
        )


def _stream(*key: int) -> np.random.RandomState:
    # NumPy promises that this generator's draws never change; its newer one, and torch's, may.
    return np.random.RandomState(np.random.MT19937(list(key)))


def _adjacencies(n: int) -> Tensor:
    """Return the five matrices ``[5, n, n]``, in the order of ``families``. Node 0 is the hub."""
    nodes = torch.arange(n, device="cpu")
    gap, hub = (nodes[:, None] - nodes).abs(), torch.minimum(nodes[:, None], nodes) == 0
    path = gap == 1
    complete, cycle, wheel = gap > 0, path | (gap == n - 1), hub | path | (gap == n - 2)
    return torch.stack([complete, hub, cycle, path, wheel]) & complete


def _distances(weights: Tensor) -> Tensor:
    """Return the shortest paths by Floyd and Warshall, in ``[graphs, n, n]``. 0 is no edge."""
    distances = weights.where(weights > 0, torch.inf)
    distances.diagonal(dim1=1, dim2=2).zero_()
    for via in range(weights.size(1)):
        distances = distances.minimum(distances[:, :, via, None] + distances[:, None, via])
    return distances
