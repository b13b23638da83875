"""Count the pairs of graphs that untrained models tell apart, in float64.

Two graphs differ if their outputs are over 100 times further apart than either's is from that of a
relabelled copy. As a control, each graph is also compared with a second copy.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from tqdm import tqdm

from benchmarks.experiments.deep.checkpoint import Checkpoint
from benchmarks.experiments.deep.graph6 import read_graph6, relabelled, to_data
from benchmarks.experiments.deep.networks import NAMES, build
from benchmarks.experiments.deep.options import parse_separation, separation_options
from pyg_univgnn import set_limits

MARGIN = 100
SECONDS_BETWEEN_SAVES = 10


@torch.no_grad()
def embed(kind: str, graphs: list[Data], title: str, args: argparse.Namespace) -> dict[int, Tensor]:
    """For each graph that is not skipped, its output and those of two copies."""
    model = build(kind, graphs[0], args.width, "graph", args).double().eval()
    checkpoint = Checkpoint(kind, graphs, args)
    outputs, saved = checkpoint.load(), time.monotonic()
    for place, graph in enumerate(tqdm(graphs, title, leave=False, unit="graph")):
        if place not in outputs and graph.num_nodes <= args.max_nodes:
            torch.manual_seed(hash((args.seed, place)))
            data = Batch.from_data_list([graph, relabelled(graph), relabelled(graph)])
            data.x = data.x.double()
            # --max-nodes is the limit here, and it skips.
            with set_limits(work=math.inf, memory=math.inf):
                outputs[place] = model(data.to(args.device)).cpu()
        if time.monotonic() > saved + SECONDS_BETWEEN_SAVES:
            checkpoint.save(outputs)
            saved = time.monotonic()
    checkpoint.save(outputs)
    return outputs


def tally(outputs: dict[int, Tensor], graphs: int, pairs: str) -> tuple[int, int, int, int]:
    """The pairs separated, in all and skipped, and the copies called different."""
    total = math.comb(graphs, 2) if pairs == "all" else graphs // 2
    if not outputs:
        return 0, total, total, 0
    places = torch.tensor(list(outputs))
    groups = places // (graphs if pairs == "all" else 2)
    own, copy, control = torch.stack(list(outputs.values())).unbind(1)
    # A copy's distance can be zero by luck.
    least = torch.finfo(own.dtype).eps * own.norm(dim=1)
    bounds = MARGIN * (own - copy).norm(dim=1).maximum(least)
    separated = tried = 0
    for first in range(len(own)):
        partners = (groups == groups[first]) & (places > places[first])
        gaps = (own[partners] - own[first]).norm(dim=1)
        separated += int((gaps > bounds[partners].maximum(bounds[first])).sum())
        tried += len(gaps)
    return separated, total, total - tried, int(((own - control).norm(dim=1) > bounds).sum())


def main() -> None:
    parser = separation_options(__doc__)
    option = parser.add_argument
    option("files", type=Path, nargs="+", help="graphs in graph6, one a line")
    option("--pairs", choices=["consecutive", "all"], default="all", help="within each file")
    args = parse_separation(parser)
    files = {path: list(map(to_data, read_graph6(path))) for path in vars(args).pop("files")}
    for path, graphs in files.items():
        if len(graphs) < 2 or (args.pairs == "consecutive" and len(graphs) % 2):
            parser.error(f"{path} has {len(graphs)} graphs, which do not make {args.pairs} pairs")

    print(f"{'':<20}{'separated':>10}{'pairs':>8}{'skipped':>9}{'copies called different':>25}")
    for kind in args.models:
        for path, graphs in files.items():
            outputs = embed(kind, graphs, path.name, args)
            figures = "{:>10}{:>8}{:>9}{:>25}".format(*tally(outputs, len(graphs), args.pairs))
            print(f"{NAMES[kind]:<20}{figures}  {path.name}", flush=True)


if __name__ == "__main__":
    main()
