"""Measure the scoring of links: beside SEAL on Cora, and as a hub grows. Needs Linux with glibc."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import to_undirected

from benchmarks.command import choose, options, run
from benchmarks.contenders import as_new, named
from benchmarks.experiments.links.seal import SEAL
from benchmarks.experiments.links.whole import Pairs
from benchmarks.floors import matrix_products, record_products
from benchmarks.measure import Contender, Contenders
from benchmarks.targets import Case, faster, ratio
from pyg_univgnn.nn import KroneckerGNN

SETTINGS = {"hops": 2, "width": 16, "node_width": 64, "layers": 2, "dropout": 0.0}
SETTINGS |= {"hide": 0.1, "feature_dropout": 0.5}


def scoring(model: Pairs | SEAL, data: Data) -> Contender:
    def step() -> list[torch.Tensor]:
        return [model.eval().score(as_new(data))]

    return Contender(torch.no_grad()(step), role="peer" if isinstance(model, SEAL) else "ours")


def beside_seal(root: Path) -> Contenders:
    """The example's models, on all the links that they train on, and random pairs."""
    split = RandomLinkSplit(0.1, 0.2, True, add_negative_train_samples=False)
    train = split(Planetoid(root / "Planetoid", "Cora")[0])[0]
    others = torch.randint(train.num_nodes, (2, 10_000 - len(train.edge_label)), device="cpu")
    asked = train.clone().update({"edge_label": torch.ones(10_000)})
    asked.edge_label_index = torch.cat([train.edge_label_index, others], dim=1)
    models = {"ours": Pairs(train, argparse.Namespace(**SETTINGS))}
    models |= {f"SEAL, hops={h}": SEAL(train, argparse.Namespace(seal_hops=h)) for h in (1, 2)}
    found = {name: scoring(model, asked) for name, model in models.items()}
    floor = matrix_products(record_products(models["ours"], found["ours"].step))
    return found | {"matrix products": floor}


def around_hub(degree: int, product: str) -> tuple[KroneckerGNN, Callable[[], list[torch.Tensor]]]:
    star = torch.stack([torch.zeros(degree, dtype=torch.long), 1 + torch.arange(degree)])
    edges, asked = to_undirected(star), torch.randint(1, degree, (2, 1000))
    model = KroneckerGNN(0, 16, 2, 1, level="link", hops=2, product=product)

    def step() -> list[torch.Tensor]:
        out = model(None, edges.clone(), edge_label_index=asked.clone())
        return list(torch.autograd.grad(out.sum(), list(model.parameters())))

    return model, step


def hubs() -> Contenders:
    found = {}
    for degree in 150, 300, 600:
        model, step = around_hub(degree, "edges")
        contenders = {
            "ours": Contender(step),
            "matrix products": matrix_products(record_products(model, step)),
            "pairs": Contender(around_hub(degree, "pairs")[1], role="peer"),
        }
        found |= named(f"edges, {degree}", contenders)
    return found


def cases(root: Path) -> dict[str, Case]:
    growth = [ratio("edges, 600", "edges, 300", "memory", "at most", 5)]
    return {
        "cora": Case(
            "10,000 links on Cora, inference",
            partial(beside_seal, root),
            [faster(20, f"SEAL, hops={hops}") for hops in (1, 2)],
        ),
        "hub": Case("a step on a star, by product and degree", hubs, growth),
    }


def main() -> None:
    parser = options("python -m benchmarks.links", __doc__, cases(Path()))
    parser.add_argument("--root", type=Path, default="data", help="of Planetoid/")
    args = parser.parse_args()
    chosen = choose(parser, args, cases(args.root))
    with torch.device(args.device):
        for product in ("edges", "pairs"):  # Loads the libraries and the kernels.
            around_hub(50, product)[1]()
    run(chosen, args)


if __name__ == "__main__":
    main()
