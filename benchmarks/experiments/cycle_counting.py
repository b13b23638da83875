"""Count the cycles of 3 to 6 nodes through each node, from the pairs within two hops, beside GIN.

Each graph is regular, less as many random edges as it has nodes. The first 30% of the graphs train,
the next 20% choose the epoch, and the rest test.
"""

import random

import networkx as nx
import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from torch_geometric.data import Data

from benchmarks.experiments.deep.graph6 import to_data
from benchmarks.experiments.deep.options import count, training_options
from benchmarks.experiments.deep.training import Task, compare, error_over_variance

LENGTHS = range(3, 7)
DEGREES = {10: 6, 15: 6, 20: 5, 30: 5}
"""By the number of nodes."""


def count_cycles(graph: nx.Graph) -> Tensor:
    """A column for each length. A cycle may have chords."""
    counts = [[0.0] * len(LENGTHS) for _ in graph]
    for cycle in nx.simple_cycles(graph, LENGTHS[-1]):
        for node in cycle:
            counts[node][len(cycle) - LENGTHS[0]] += 1
    return torch.tensor(counts)


def draw(generator: random.Random, regular: bool) -> Data:
    if regular:
        graph = nx.random_regular_graph(4, 20, generator)
    else:
        nodes = generator.choice(list(DEGREES))
        graph = nx.random_regular_graph(DEGREES[nodes], nodes, generator)
        graph.remove_edges_from(generator.sample(list(graph.edges), nodes))
    data = to_data(graph)
    data.y = count_cycles(graph)
    return data


def main() -> None:
    parser = training_options(__doc__, epochs=40)
    parser.add_argument("--graphs", type=count, default=5000, help="to draw")
    parser.add_argument("--regular", action="store_true", help="20 nodes of degree 4, all alike")
    parser.set_defaults(models=["gin", "wrapped-conv", "local"])
    args = parser.parse_args()
    if args.regular and args.models == parser.get_default("models"):
        args.models = args.models[1:]  # GIN's BatchNorm would have only rounding errors to scale.
    if args.graphs < 10:
        parser.error("--graphs must be at least 10")
    generator = random.Random(args.seed)
    graphs = [draw(generator, args.regular) for _ in range(args.graphs)]
    first, second = 3 * args.graphs // 10, args.graphs // 2
    splits = graphs[:first], graphs[first:second], graphs[second:]
    task = Task(*splits, "node", mse_loss, error_over_variance)
    compare(task, "Test MSE / variance", [f"{length}-cycles" for length in LENGTHS], args)


if __name__ == "__main__":
    main()
