"""BREC's own test (Wang and Zhang, 2024): train a fresh model on each pair, then a paired test.

A pair counts if Hotelling's T² of the differences between its graphs' outputs is over the
threshold, and is not that of one graph against itself. A run is reliable if that is never over it.
"""

import argparse
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cosine_embedding_loss
from torch_geometric.data import Batch, Data
from tqdm import tqdm

from benchmarks.experiments.deep.checkpoint import Checkpoint
from benchmarks.experiments.deep.graph6 import read_graph6, relabelled, to_data
from benchmarks.experiments.deep.hard_pairs import twisted_pairs
from benchmarks.experiments.deep.networks import NAMES, build
from benchmarks.experiments.deep.options import count, parse_separation, separation_options
from pyg_univgnn import set_limits

LABELLINGS, OUTPUTS, PAIRS_IN_A_BATCH = 32, 16, 8
EPOCHS, ENOUGH_LOSS, RATE, WEIGHT_DECAY = 20, 0.2, 1e-4, 1e-4
THRESHOLD, RIDGE = 72.34, 1e-7

ENTRIES_AT_ONCE = 2**18
"""Of a dense state. A batch is run in parts, which only the models with BatchNorm would notice."""

Pair = tuple[Data, Data]


def outputs(model: torch.nn.Module, pairs: Sequence[Pair], device: str) -> tuple[Tensor, Tensor]:
    data = Batch.from_data_list([graph for pair in pairs for graph in pair])
    data.x = data.x.to(next(model.parameters()).dtype)
    out = model(data.to(device))
    return out[0::2], out[1::2]


def train(
    model: torch.nn.Module, pairs: Sequence[Pair], at_once: int, args: argparse.Namespace
) -> None:
    optimizer = torch.optim.Adam(model.parameters(), RATE, weight_decay=WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for _ in range(EPOCHS):
        mean = 0.0
        for first in range(0, LABELLINGS, PAIRS_IN_A_BATCH):
            batch = pairs[first : first + (1 if args.one_labelling else PAIRS_IN_A_BATCH)]
            optimizer.zero_grad()
            for start in range(0, len(batch), at_once):
                a, b = outputs(model, batch[start : start + at_once], args.device)
                loss = cosine_embedding_loss(a, b, -a.new_ones(len(a))) * len(a) / len(batch)
                loss.backward()
                mean += loss.item() * PAIRS_IN_A_BATCH / LABELLINGS
            optimizer.step()
        if mean < ENOUGH_LOSS:
            return
        scheduler.step(mean)


def t_squared(differences: Tensor) -> float:
    """The ridge is for a model that is exactly invariant, whose differences do not vary."""
    differences = differences.double().cpu()
    mean, covariance = differences.mean(0), differences.T.cov() + RIDGE * torch.eye(OUTPUTS)
    return float(mean @ torch.linalg.pinv(covariance) @ mean) if mean.isfinite().all() else math.nan


def examine(kind: str, a: Data, b: Data, args: argparse.Namespace) -> tuple[float, float]:
    """T² of the two graphs, and of the first against itself."""
    model = build(kind, a, OUTPUTS, "graph", args).to(getattr(torch, args.dtype))
    apart, alike = ([(relabelled(a), relabelled(x)) for _ in range(LABELLINGS)] for x in (b, a))
    state_order = args.state_order if kind == "kronecker" else 2
    entries = 2 * max(a.num_nodes, b.num_nodes, 1) ** state_order
    is_dense = kind in ("ign", "ppgn", "kronecker")
    at_once = max(ENTRIES_AT_ONCE // entries, 1) if is_dense else PAIRS_IN_A_BATCH
    train(model.train(), apart, at_once, args)
    model.eval()

    @torch.no_grad()
    def statistic(pairs: Sequence[Pair]) -> float:
        parts = (pairs[first : first + at_once] for first in range(0, LABELLINGS, at_once))
        return t_squared(torch.cat([torch.sub(*outputs(model, p, args.device)) for p in parts]))

    return statistic(apart), statistic(alike)


def examine_all(kind: str, name: str, graphs: list[Data], args: argparse.Namespace) -> list[int]:
    """The pairs separated, in all and skipped, and those that fail the check of reliability."""
    # No pair's result depends on --max-nodes, so a run with a higher one resumes too.
    checkpoint = Checkpoint(kind, graphs, argparse.Namespace(**vars(args) | {"max_nodes": None}))
    found, results = checkpoint.load(), []
    pairs = list(zip(graphs[::2], graphs[1::2], strict=True))
    for place, (a, b) in enumerate(tqdm(pairs, name, leave=False, unit="pair")):
        if max(a.num_nodes, b.num_nodes) > args.max_nodes:
            continue
        if place not in found:
            with set_limits(work=math.inf, memory=math.inf):  # --max-nodes is the limit here.
                found[place] = examine(kind, a, b, args)
            checkpoint.save(found)
        results.append(found[place])
    separated = sum(t > THRESHOLD and not math.isclose(t, own, rel_tol=1e-5) for t, own in results)
    unreliable = sum(not own < THRESHOLD for _, own in results)
    return [separated, len(pairs), len(pairs) - len(results), unreliable]


def main() -> None:
    parser = separation_options(__doc__)
    option = parser.add_argument
    option("files", type=Path, nargs="*", help="a family each, in graph6, two lines a pair")
    option(
        "--generate", type=count, help="up to so many pairs of our own, on which to choose settings"
    )
    option("--one-labelling", action="store_true", help="in a step; enough for an invariant model")
    option("--dtype", choices=["float32", "float64"], default="float32", help="of the model")
    parser.set_defaults(models=["kronecker"])
    args = parse_separation(parser)
    if args.frequency and args.dtype != "float64":
        parser.error("--frequency needs --dtype float64, or rounding errors drown the outputs")
    families = [(path.stem, read_graph6(path)) for path in vars(args).pop("files")]
    if generate := vars(args).pop("generate"):
        if args.max_nodes < 56:
            parser.error("--generate needs --max-nodes of at least 56")
        pairs = islice(twisted_pairs(args.seed, args.max_nodes), generate)
        families.append(("generated", [graph for pair in pairs for graph in pair]))
    if not families:
        parser.error("pass some files, or --generate")
    for name, graphs in families:
        if not graphs or len(graphs) % 2:
            parser.error(f"{name} has {len(graphs)} graphs, which do not make pairs")

    row = "{:<20}{:>10}{:>8}{:>9}{:>12}  {}".format
    print(row("", "separated", "pairs", "skipped", "unreliable", ""))
    for kind in args.models:
        rows = []
        for name, graphs in families:
            rows.append(examine_all(kind, name, list(map(to_data, graphs)), args))
            print(row(NAMES[kind], *rows[-1], name), flush=True)
        total = list(map(sum, zip(*rows, strict=True)))
        print(row(NAMES[kind], *total, f"in all: {'NOT ' * bool(total[-1])}reliable"))


if __name__ == "__main__":
    main()
