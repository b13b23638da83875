"""Predict the held-out links of an undirected graph, beside a count of common neighbours."""

import argparse
from copy import deepcopy
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import from_networkx, remove_self_loops, to_undirected
from tqdm import trange

from pyg_univgnn import GraphTensor, product_at
from pyg_univgnn.nn import KroneckerGNN
from pyg_univgnn.transforms import HideLinks


def read_edges(path: Path, delimiter: str | None) -> Tensor:
    """The ids that occur are numbered from 0."""
    options = {"comments": ("#", "%"), "delimiter": delimiter, "encoding": "utf-8-sig"}
    try:
        ids = np.loadtxt(path, np.int64, usecols=(0, 1), ndmin=2, **options)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {error} Expected two integers a line; see --delimiter") from None
    return torch.from_numpy(ids).T.unique(return_inverse=True)[1]


def score(model: KroneckerGNN, data: Data) -> Tensor:
    """The model tells (i, j) from (j, i), and this graph does not."""
    both_ways = torch.cat([data.edge_label_index, data.edge_label_index.flip(0)], dim=1)
    return model(data.x, data.edge_index, edge_label_index=both_ways).view(2, -1).mean(0)


def common_neighbours(data: Data) -> Tensor:
    edges = GraphTensor.from_pyg(None, data.edge_index, num_nodes=data.num_nodes, hops=1)
    return product_at(edges, edges, data.edge_label_index).squeeze(1)


def auc(scores: Tensor, data: Data) -> float:
    """In percent: how often a link scores above a non-edge."""
    links, others = (scores[data.edge_label == label].detach().cpu() for label in (1, 0))
    return 100 * float(mannwhitneyu(links, others).statistic) / (len(links) * len(others))


def fit(model: KroneckerGNN, train: Data, val: Data, args: argparse.Namespace) -> None:
    """Each step hides the tenth of the links that it supervises, or the model would see them."""
    optimizer, hide = torch.optim.Adam(model.parameters(), args.lr), HideLinks(0.1, negatives=1)
    best, weights = -1.0, None
    for _ in trange(args.epochs, unit="epoch"):
        for data in (hide(train) for _ in range(10)):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(score(model.train(), data), data.edge_label).backward()
            optimizer.step()
        if (found := auc(score(model.eval(), val), val)) > best:
            best, weights = found, deepcopy(model.state_dict())
    model.load_state_dict(weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--file", type=Path, help="an edge on each line; without it, a random small world")
    option("--delimiter", help="between the two ids, if it is not white space")
    option("--hops", type=int, default=2, help="of the pairs; 1 for a graph with large hubs")
    option("--width", type=int, default=16, help="channels of the pairs")
    option("--layers", type=int, default=2, help="of the model")
    option("--epochs", type=int, default=10, help="of ten steps each")
    option("--lr", type=float, default=0.003, help="Adam's learning rate")
    option("--seed", type=int, default=0, help="for the split and the weights")
    option("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()

    seed_everything(args.seed)
    if args.file is None:
        edges = from_networkx(nx.watts_strogatz_graph(500, 4, 0.1)).edge_index
    else:
        edges = read_edges(args.file, args.delimiter)
    edges = to_undirected(remove_self_loops(edges)[0])
    if edges.size(1) < 40 or args.epochs < 1:
        parser.error("the graph needs at least 20 edges, and --epochs must be at least 1")
    graph = Data(
        torch.empty(int(edges.max()) + 1, 0), edges
    )  # Features of the nodes would go here.
    split = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, val, test = (each.to(args.device) for each in split(graph))

    model = KroneckerGNN(graph.x.size(1), args.width, args.layers, 1, level="link", hops=args.hops)
    fit(model.to(args.device), train, val, args)
    print(f"{'':<20}test AUC")
    print(f"{'common neighbours':<20}{auc(common_neighbours(test), test):8.1f}")
    print(f"{'KroneckerGNN':<20}{auc(score(model, test), test):8.1f}")


if __name__ == "__main__":
    main()
