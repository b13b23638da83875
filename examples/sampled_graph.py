"""Classify the nodes of a graph with hubs, from samples of their neighbourhoods.

SAGEConvs are trained with and without WithPairs. NeighborLoader needs pyg-lib or torch-sparse.
"""

import argparse

import torch
from torch import Tensor
from torch.nn import LayerNorm, Linear, Module, ModuleList
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.datasets import HeterophilousGraphDataset
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import SAGEConv
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE
from torch_geometric.utils import degree, remove_self_loops, to_undirected
from tqdm import trange

from pyg_univgnn.nn import WithPairs

NO_SAMPLER = """\
PyG's NeighborLoader needs a sampler, and neither pyg-lib nor torch-sparse is installed. With a C++
compiler: pip install --no-build-isolation torch-scatter torch-sparse"""


def rings_and_hubs(num_nodes: int) -> Data:
    """Class 1 lies on rings of 4, and class 0 on rings of 12. Each node also follows a hub."""
    labels = torch.arange(2).repeat_interleave(num_nodes // 24 * 12)
    nodes = torch.arange(len(labels))
    popularity = 1 / (1 + torch.randperm(len(nodes))) ** 0.8
    edges = [torch.stack([nodes, popularity.multinomial(len(nodes), replacement=True)])]
    for label, length in enumerate((12, 4)):
        rings = nodes[labels == label].view(-1, length)
        edges.append(torch.stack([rings.flatten(), rings.roll(1, dims=1).flatten()]))
    edge_index = to_undirected(remove_self_loops(torch.cat(edges, dim=1))[0])
    is_training = torch.rand(len(nodes)) < 0.5
    masks = {"train_mask": is_training, "test_mask": ~is_training}
    return Data(x=torch.ones(len(nodes), 1), edge_index=edge_index, y=labels, **masks)


def tolokers(root: str) -> Data:
    """Workers who shared a task, and whether each was banned. This is the first of ten splits."""
    graph = HeterophilousGraphDataset(root, "Tolokers")[0]
    masks = {name: graph[name][:, 0] for name in ("train_mask", "test_mask")}
    return Data(x=graph.x, edge_index=graph.edge_index, y=graph.y, **masks)


class Network(Module):
    def __init__(self, in_channels: int, width: int, with_pairs: bool) -> None:
        super().__init__()
        convs = [SAGEConv(width, width) for _ in range(2)]
        self.convs = ModuleList(map(WithPairs, convs) if with_pairs else convs)
        self.norms = ModuleList(LayerNorm(width) for _ in convs)
        self.encoder, self.head = Linear(in_channels, width), Linear(width, 1)

    def forward(self, sample: Data) -> Tensor:
        """Return a score for each seed. The seeds are the first nodes of a sample."""
        x = self.encoder(sample.x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + conv(norm(x), sample.edge_index).relu()
        return self.head(x[: sample.batch_size]).squeeze(1)


def samples(graph: Data, seeds: Tensor, args: argparse.Namespace, shuffle: bool) -> NeighborLoader:
    # A sample with only the edges that the sampler followed would lack most cycles. pyg-lib has no
    # induced samples, but can add the reverse of each edge.
    kind = "induced" if WITH_TORCH_SPARSE else "bidirectional"
    options = {"batch_size": args.batch_size, "shuffle": shuffle, "subgraph_type": kind}
    return NeighborLoader(graph, args.neighbours, input_nodes=seeds, **options)


def train(model: Network, graph: Data, args: argparse.Namespace) -> None:
    loader = samples(graph, graph.train_mask, args, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    for _ in trange(args.epochs, desc="training", unit="epoch"):
        for sample in loader:
            sample = sample.to(args.device)
            labels = sample.y[: sample.batch_size].float()
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model(sample), labels).backward()
            optimizer.step()


@torch.no_grad()
def area_under_curve(model: Network, graph: Data, args: argparse.Namespace) -> float:
    """The share of the pairs of test nodes, one of each class, that the scores put in order."""
    # The whole graph has more cycles and more hubs than the samples that the model has seen.
    loader = samples(graph, graph.test_mask, args, shuffle=False)
    scores = torch.cat([model.eval()(sample.to(args.device)).cpu() for sample in loader])
    labels = graph.y[graph.test_mask]
    lower, higher = scores[labels == 0].sort().values, scores[labels == 1]
    ranks = torch.searchsorted(lower, higher) + torch.searchsorted(lower, higher, right=True)
    return float(ranks.double().mean() / (2 * len(lower)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--root", help="a folder for Tolokers; without it, a graph is generated")
    parser.add_argument("--nodes", type=int, default=24_000, help="to generate; rounded to 24s")
    parser.add_argument("--neighbours", type=int, nargs="+", default=[10, 5], help="in each hop")
    parser.add_argument("--batch-size", type=int, default=128, help="seeds in a sample")
    parser.add_argument("--width", type=int, default=32, help="channels in each layer")
    parser.add_argument("--epochs", type=int, default=3, help="passes over the training nodes")
    parser.add_argument("--lr", type=float, default=5e-3, help="Adam's learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the graph, samples and weights")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if min(args.batch_size, args.epochs) < 1 or args.nodes < 96:
        parser.error("need --batch-size and --epochs >= 1, and --nodes >= 96")
    if not (WITH_PYG_LIB or WITH_TORCH_SPARSE):
        raise SystemExit(NO_SAMPLER)

    seed_everything(args.seed)
    graph = tolokers(args.root) if args.root else rings_and_hubs(args.nodes)
    largest = int(degree(graph.edge_index[1]).max())
    print(f"{graph.num_nodes} nodes, {graph.num_edges} edges, and a largest degree of {largest}.")

    results = {}
    for name in "SAGEConv", "WithPairs(SAGEConv)":
        seed_everything(args.seed)
        model = Network(graph.num_features, args.width, name != "SAGEConv").to(args.device)
        train(model, graph, args)
        results[name] = area_under_curve(model, graph, args)
    print(f"\nArea under the ROC curve in percent, on {int(graph.test_mask.sum())} test nodes:\n")
    for name, area in results.items():
        print(f"{name:<22}{100 * area:5.1f}")


if __name__ == "__main__":
    main()
