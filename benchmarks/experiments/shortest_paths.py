"""Predict the distance between every two nodes of random graphs, beside a GIN baseline."""

import random

import networkx as nx
import torch
from torch.nn.functional import mse_loss
from torch_geometric.data import Data

from benchmarks.experiments.deep.graph6 import to_data
from benchmarks.experiments.deep.options import count, training_options
from benchmarks.experiments.deep.training import Task, compare, error_over_variance


def random_graph(n: int) -> Data:
    """A tree, and up to n / 4 more edges."""
    graph = nx.from_prufer_sequence(random.choices(range(n), k=n - 2))
    graph.add_edges_from(random.sample(range(n), 2) for _ in range(random.randint(0, n // 4)))
    data = to_data(graph)
    data.pair_index = torch.triu_indices(n, n, 1)
    distances = torch.from_numpy(nx.floyd_warshall_numpy(graph, range(n))).float()
    data.y = distances[tuple(data.pair_index)].unsqueeze(1)
    return data


def main() -> None:
    parser = training_options(__doc__, epochs=10)
    parser.add_argument("--graphs", type=count, default=1000, help="to train on, and to test on")
    parser.add_argument("--sizes", type=count, nargs=2, default=[10, 20], help="least, most nodes")
    parser.set_defaults(walk_length=0)  # The hop counts that come with walks are the targets.
    args = parser.parse_args()
    if not 4 <= args.sizes[0] <= args.sizes[1]:
        parser.error("--sizes must rise, from 4 or more")
    random.seed(args.seed)
    counts = args.graphs, max(args.graphs // 5, 1), args.graphs
    splits = ([random_graph(random.randint(*args.sizes)) for _ in range(each)] for each in counts)
    task = Task(*splits, "pair", mse_loss, error_over_variance)
    compare(task, "Test MSE / variance", ["distance"], args)


if __name__ == "__main__":
    main()
