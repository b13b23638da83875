"""Predict the held-out links of Cora or of an edge list, beside heuristics, a GCN and SEAL."""

import argparse
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from math import nan
from pathlib import Path
from time import perf_counter

import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.transforms import RandomLinkSplit
from tqdm import trange

from benchmarks.experiments.deep.options import count
from benchmarks.experiments.links.graphs import read_edge_list
from benchmarks.experiments.links.heuristics import shared_neighbours
from benchmarks.experiments.links.seal import SEAL
from benchmarks.experiments.links.whole import AutoEncoder, Pairs

NAMES = {
    "common": "common neighbours",
    "resource": "resource allocation",
    "gae": "GCN auto-encoder",
    "seal": "SEAL",
    "kronecker": "KroneckerGNN",
}
POWERS = {"common": 0, "resource": -1}
NETWORKS = {"gae": AutoEncoder, "seal": SEAL, "kronecker": Pairs}

Scorer = Callable[[Data], Tensor]


@torch.no_grad()
def evaluate(score: Scorer, data: Data) -> dict[str, float]:
    """In percent. A hit is a link that scores above the hundredth of the non-edges."""
    scores, is_link = score(data).cpu(), data.edge_label.bool().cpu()
    links, others = scores[is_link], scores[~is_link]
    hits = (links > others.topk(100).values[-1]).float().mean().item() if len(others) > 100 else nan
    auc = float(mannwhitneyu(links, others).statistic) / (len(links) * len(others))
    return {"auc": 100 * auc, "hits": 100 * hits}


def fit(model: Module, train: Data, val: Data, name: str, args: argparse.Namespace) -> None:
    """It ends with the weights of the epoch with the best validation AUC."""
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    best, weights, epochs = -1.0, None, trange(args.epochs, desc=name, unit="epoch", leave=False)
    for _ in epochs:
        for batch in model.train().batches(train):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model(batch), batch.edge_label).backward()
            optimizer.step()
        if (found := evaluate(model.eval().score, val)["auc"]) > best:
            best, weights = found, deepcopy(model.state_dict())
        epochs.set_postfix(val=f"{found:.1f}")
    model.load_state_dict(weights)


def run(kind: str, graph: Data, seed: int, args: argparse.Namespace) -> list[float]:
    seed_everything(seed)
    split = RandomLinkSplit(args.val, args.test, True, add_negative_train_samples=False)
    (train, val, test), start = (each.to(args.device) for each in split(graph)), perf_counter()
    if args.train_edges_only:
        test.edge_index = train.edge_index
    if kind in POWERS:
        score: Scorer = partial(shared_neighbours, power=POWERS[kind])
    else:
        model = NETWORKS[kind](train, args).to(args.device)
        fit(model, train, val, NAMES[kind], args)
        score = model.score
    found = *evaluate(score, test).values(), evaluate(score, val)["auc"]
    return [*found, perf_counter() - start]


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--file", type=Path, help="an undirected edge on each line, in place of Cora")
    option("--delimiter", help="between the two ids, if it is not white space")
    option("--columns", type=count, nargs=2, help="of the two ids, counted from 1")
    option("--nodes", type=count, help="how many, if ids count from 0 and some have no edge")
    option("--root", default="data/Planetoid", help="where Cora is, or is downloaded to")
    option("--val", type=float, default=0.05, help="the share of the edges that chooses the epoch")
    option("--test", type=float, default=0.1, help="the share that tests")
    option("--train-edges-only", action="store_true", help="test without the validation edges")
    option("--models", nargs="+", choices=NAMES, default=list(NAMES), help="to compare")
    option("--hops", type=count, default=2, help="of KroneckerGNN's pairs")
    option("--seal-hops", type=count, default=2, help="of SEAL's subgraphs")
    option("--width", type=count, default=16, help="channels of the pairs")
    option("--node-width", type=count, default=64, help="channels of the nodes")
    option("--layers", type=count, default=2, help="of KroneckerGNN and of the auto-encoder")
    option("--dropout", type=float, default=0.0, help="in their hidden layers")
    option("--feature-dropout", type=float, default=0.5, help="of their input")
    option("--hide", type=float, default=0.1, help="the share of the links in each of their steps")
    option("--epochs", type=count, default=10, help="for each run")
    option("--lr", type=float, default=0.003, help="Adam's learning rate")
    option("--seed", type=int, default=0, help="of the first run")
    option("--runs", type=count, default=3, help="of each model, with the next seeds and splits")
    option("--device", default="cpu", help="such as cpu or cuda")
    return parser


def main() -> None:
    args = options().parse_args()
    torch.set_flush_denormal(True)
    if args.file is None:
        graph = Planetoid(args.root, "Cora")[0]
    else:
        graph = read_edge_list(args.file, args.delimiter, args.nodes, args.columns)
    edges = graph.num_edges // 2
    if min(args.val, args.test, 1 - args.val - args.test) * edges < 1:
        raise SystemExit(f"--val and --test leave a split with none of the {edges} edges")
    print(f"{graph.num_nodes:,} nodes and {edges:,} edges, in percent over {args.runs} runs")
    print(f"{'':<20}{'AUC':>13}{'Hits@100':>13}{'validation':>12}{'seconds a run':>15}")
    for kind in args.models:
        runs = [run(kind, graph, args.seed + each, args) for each in range(args.runs)]
        spread, (auc, hits, val, seconds) = torch.std_mean(torch.tensor(runs), 0, correction=0)
        tests = f"{auc:7.1f} ± {spread[0]:3.1f}{hits:7.1f} ± {spread[1]:3.1f}"
        print(f"{NAMES[kind]:<20}{tests}{val:12.1f}{seconds:15.0f}", flush=True)


if __name__ == "__main__":
    main()
