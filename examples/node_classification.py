"""Classify the papers of a citation graph, whole and with its public split, beside GCN."""

import argparse
from time import perf_counter

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy, dropout
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import NormalizeFeatures
from tqdm import trange

from pyg_univgnn.nn import KroneckerConv, KroneckerGNN

NAMES = {"gcn": "GCNConv", "kronecker-conv": "KroneckerConv", "local": "KroneckerGNN"}


class TwoLayers(Module):
    def __init__(self, conv: type[Module], channels: tuple[int, int, int], rate: float) -> None:
        super().__init__()
        self.first, self.second, self.rate = conv(*channels[:2]), conv(*channels[1:]), rate

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = dropout(self.first(x, edge_index).relu(), self.rate, self.training)
        return self.second(x, edge_index)


def build(kind: str, features: int, classes: int, args: argparse.Namespace) -> Module:
    if kind == "local":
        options = {"node_channels": args.width, "dropout": args.dropout}
        return KroneckerGNN(features, 16, 2, classes, hops=2, **options)
    conv = GCNConv if kind == "gcn" else KroneckerConv
    return TwoLayers(conv, (features, args.width, classes), args.dropout)


def fit(model: Module, data: Data, name: str, args: argparse.Namespace) -> tuple[float, float]:
    """The best validation accuracy, and the test accuracy of the first epoch that has it."""
    optimizer = torch.optim.Adam(model.parameters(), args.lr, weight_decay=args.weight_decay)
    words, best = data.x.nonzero(as_tuple=True), (-1.0, 0.0)
    for _ in trange(args.epochs, desc=name, unit="epoch", leave=False):
        # Dropout on the few entries that are not zero draws a hundredth of the random numbers.
        x = data.x.index_put(words, dropout(data.x[words], args.dropout))
        optimizer.zero_grad()
        out = model.train()(x, data.edge_index)
        cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        with torch.no_grad():
            right = 100.0 * (model.eval()(data.x, data.edge_index).argmax(1) == data.y)
        if (val := right[data.val_mask].mean().item()) > best[0]:
            best = val, right[data.test_mask].mean().item()
    return best


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--dataset", choices=["Cora", "CiteSeer", "PubMed"], default="Cora", help="of Planetoid")
    option("--root", default="data/Planetoid", help="where it is, or is downloaded to")
    option("--models", nargs="+", choices=NAMES, default=list(NAMES), help="to compare")
    option("--width", type=int, default=64, help="channels of the nodes")
    option("--dropout", type=float, default=0.5, help="of the features and the hidden layers")
    option("--epochs", type=int, default=100, help="for each run")
    option("--lr", type=float, default=0.01, help="Adam's learning rate")
    option("--weight-decay", type=float, default=5e-4, help="added to the gradients")
    option("--seed", type=int, default=0, help="of the first run")
    option("--runs", type=int, default=5, help="of each model, with the next seeds")
    option("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if min(args.width, args.epochs, args.runs) < 1:
        parser.error("--width, --epochs and --runs must be at least 1")
    torch.set_flush_denormal(True)  # Weight decay makes such numbers, and a CPU is slow on them.
    dataset = Planetoid(args.root, args.dataset, transform=NormalizeFeatures())
    data = dataset[0].to(args.device)

    print(f"{args.dataset}, accuracy in percent over {args.runs} runs")
    print(f"{'':<16}{'test':>6}{'deviation':>11}{'validation':>12}{'seconds a run':>15}")
    for kind in args.models:
        runs, start = [], perf_counter()
        for seed in range(args.seed, args.seed + args.runs):
            torch.manual_seed(seed)
            model = build(kind, dataset.num_features, dataset.num_classes, args).to(args.device)
            runs.append(fit(model, data, NAMES[kind], args))
        (_, deviation), (val, test) = torch.std_mean(torch.tensor(runs), 0, correction=0)
        seconds = (perf_counter() - start) / args.runs
        print(f"{NAMES[kind]:<16}{test:6.1f}{deviation:11.1f}{val:12.1f}{seconds:15.0f}")


if __name__ == "__main__":
    main()
