"""Learn the share of node pairs that lie in some hyperedge of a 3-uniform hypergraph."""

import random
from itertools import combinations
from math import comb

import torch
from regression import compare, parse_arguments
from torch_geometric.data import Data

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import UniversalLayer


def random_hypergraph() -> Data:
    """Between 6 and 9 nodes, and one hyperedge more than that."""
    n = random.randint(6, 9)
    hyperedges = random.sample(list(combinations(range(n), 3)), n + 1)
    covered = {pair for nodes in hyperedges for pair in combinations(nodes, 2)}
    incidences = [(node, place) for place, nodes in enumerate(hyperedges) for node in nodes]
    return Data(
        edge_index=torch.tensor(incidences).t(),
        num_nodes=n,
        y=torch.tensor([[len(covered) / comb(n, 2)]]),
        trivial=torch.eye(4)[None, n - 6],
    )


def to_tensor(data: Data) -> GraphTensor:
    # For a Data with a [3, M] hyperedge_index, from_hyperedges gives the same tensor.
    return GraphTensor.from_incidence(None, data.edge_index, batch=data.batch, order=3)


def main() -> None:
    args = parse_arguments(__doc__, epochs=15)
    print("The baseline is the mean among hypergraphs with as many nodes and hyperedges.")
    networks = {
        f"order {k}": UniversalLayer(1, 16, 1, in_order=3, order=k, act="relu") for k in (1, 2)
    }
    compare(random_hypergraph, to_tensor, networks, args)


if __name__ == "__main__":
    main()
