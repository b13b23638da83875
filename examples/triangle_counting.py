"""Count the triangles at each node of random regular graphs, which message passing cannot do."""

import argparse
import random
from collections.abc import Callable
from functools import partial

import networkx as nx
import torch
from torch.nn import BatchNorm1d, Linear, Module, ModuleList, ReLU, Sequential
from torch.nn.functional import mse_loss
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv
from torch_geometric.utils import from_networkx
from tqdm import trange

from pyg_univgnn.nn import UniversalConv, WithPairs


class ConvNet(Module):
    """Three blocks of conv, BatchNorm and ReLU."""

    def __init__(self, make_conv: Callable[[int, int], Module], width: int, eps: float) -> None:
        super().__init__()
        self.convs = ModuleList(make_conv(channels, width) for channels in (1, width, width))
        self.norms = ModuleList(BatchNorm1d(width, eps) for _ in self.convs)
        self.head = Linear(width, 1)

    def forward(self, data: Data) -> torch.Tensor:
        x = data.x
        for conv, norm in zip(self.convs, self.norms, strict=True):
            # Only UniversalConv looks beyond the edges, and so must know the graphs.
            graphs = {"batch": data.batch} if isinstance(conv, UniversalConv) else {}
            x = norm(conv(x, data.edge_index, **graphs)).relu()
        return self.head(x)


def gin_conv(in_channels: int, width: int) -> GINConv:
    return GINConv(Sequential(Linear(in_channels, width), ReLU(), Linear(width, width)))


def random_graph(degree: int, sizes: list[int]) -> Data:
    graph = nx.random_regular_graph(degree, random.choice(sizes))
    triangles = nx.triangles(graph)
    return Data(
        x=torch.ones(len(graph), 1),
        edge_index=from_networkx(graph).edge_index,
        y=torch.tensor([[float(triangles[node])] for node in graph]),
    )


def train(model: ConvNet, graphs: list[Data], name: str, args: argparse.Namespace) -> None:
    # Start from the best constant guess, so that every gain comes from the graph's structure.
    torch.nn.init.constant_(model.head.bias, torch.cat([graph.y for graph in graphs]).mean().item())
    loader = DataLoader(graphs, args.batch_size, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    model.train()
    for _ in (progress := trange(args.epochs, desc=name, unit="epoch")):
        total = 0.0
        for data in loader:
            data = data.to(args.device)
            optimizer.zero_grad()
            loss = mse_loss(model(data), data.y)
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        progress.set_postfix(loss=f"{total / len(loader):.4f}")


@torch.no_grad()
def predict(model: ConvNet, graphs: list[Data], args: argparse.Namespace) -> torch.Tensor:
    model.eval()
    batches = (data.to(args.device) for data in DataLoader(graphs, args.batch_size))
    return torch.cat([model(data) for data in batches]).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--hops", type=int, default=2, help="of WithPairs")
    parser.add_argument("--orders", type=int, nargs="*", default=[2, 3], help="of UniversalConv")
    parser.add_argument("--degree", type=int, default=4, help="of every node")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16], help="nodes in a graph")
    parser.add_argument("--graphs", type=int, default=320, help="to train on, and to test on")
    parser.add_argument("--width", type=int, default=32, help="channels in each layer")
    parser.add_argument("--epochs", type=int, default=12, help="for each model")
    parser.add_argument("--batch-size", type=int, default=32, help="graphs in a step")
    parser.add_argument("--lr", type=float, default=3e-3, help="Adam's initial learning rate")
    # To the baselines all nodes are alike, so their BatchNorm divides by sqrt(0 + eps). With the
    # usual 1e-5 that turns rounding errors into predictions far worse than an honest guess.
    parser.add_argument("--norm-eps", type=float, default=0.1, help="BatchNorm's eps")
    parser.add_argument("--seed", type=int, default=0, help="for the graphs and the weights")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if min(args.graphs, args.epochs) < 1:
        parser.error("--graphs and --epochs must be at least 1")
    if args.degree < 2 or any(n <= args.degree + 1 or n * args.degree % 2 for n in args.sizes):
        parser.error("need --degree >= 2, and --sizes above degree + 1 with size * degree even")

    seed_everything(args.seed)
    graphs = [random_graph(args.degree, args.sizes) for _ in range(2 * args.graphs)]
    train_graphs, test_graphs = graphs[: args.graphs], graphs[args.graphs :]
    counts = torch.cat([graph.y for graph in test_graphs])
    print(f"Counting triangles in {args.degree}-regular graphs, where all nodes look alike to GIN.")

    def wrapped(in_channels: int, width: int) -> WithPairs:
        return WithPairs(gin_conv(in_channels, width), hops=args.hops)

    layers = {"WithPairs(GINConv)": wrapped, "GINConv": gin_conv}
    layers |= {f"UniversalConv(order={k})": partial(UniversalConv, order=k) for k in args.orders}
    predictions = {}
    for name, make_conv in layers.items():
        seed_everything(args.seed)
        model = ConvNet(make_conv, args.width, args.norm_eps).to(args.device)
        train(model, train_graphs, f"{name:<22}", args)
        predictions[name] = predict(model, test_graphs, args)

    print(f"\nOn {len(test_graphs)} held-out graphs; always guessing the mean would score 1.\n")
    print(f"{'':<24}{'MSE / variance':>14}{'exact':>8}   first nodes")
    for name, predicted in {"truth": counts, **predictions}.items():
        error = mse_loss(predicted, counts) / counts.var(correction=0)
        exact = (predicted.round() == counts).float().mean()
        first = " ".join(f"{count:4.1f}" for count in predicted[:8, 0].tolist())
        print(f"{name:<24}{error:>14.4f}{exact:>8.1%}  {first}")


if __name__ == "__main__":
    main()
