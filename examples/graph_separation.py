"""Count the pairs of graphs that untrained models tell apart, in float64.

Two graphs differ if their outputs are over 100 times further apart than either's is from that of a
relabelled copy. As a control, each graph is also compared with a second copy.
"""

import argparse
import math
from itertools import combinations
from pathlib import Path

import torch
from deep.checkpoint import Checkpoint
from deep.graph6 import read_graph6, to_data
from deep.networks import NAMES, build
from deep.options import count, model_options
from torch import Tensor
from torch_geometric.data import Batch, Data
from tqdm import tqdm

from pyg_univgnn import set_limits

MARGIN = 100


def relabelled(graph: Data) -> Data:
    return Data(graph.x, torch.randperm(graph.num_nodes)[graph.edge_index])


@torch.no_grad()
def embed(kind: str, graphs: list[Data], title: str, args: argparse.Namespace) -> dict[int, Tensor]:
    """For each graph that is not skipped, its output and those of two copies."""
    model = build(kind, graphs[0], args.width, "graph", args).double().eval()
    checkpoint = Checkpoint(kind, graphs, args)
    outputs = checkpoint.load()
    for place, graph in enumerate(tqdm(graphs, title, leave=False, unit="graph")):
        if place not in outputs and graph.num_nodes <= args.max_nodes:
            torch.manual_seed(hash((args.seed, place)))
            data = Batch.from_data_list([graph, relabelled(graph), relabelled(graph)])
            data.x = data.x.double()
            with set_limits(work=math.inf):  # --max-nodes is the limit here, and it skips.
                outputs[place] = model(data.to(args.device)).cpu()
            checkpoint.save(outputs)
    return outputs


def rounding(outputs: Tensor) -> Tensor:
    """A copy's distance, which can be zero by luck."""
    least = torch.finfo(outputs.dtype).eps * outputs[0].norm()
    return torch.dist(outputs[0], outputs[1]).maximum(least)


def differ(first: Tensor, second: Tensor) -> bool:
    return bool(
        torch.dist(first[0], second[0]) > MARGIN * rounding(first).maximum(rounding(second))
    )


def main() -> None:
    parser = model_options(__doc__)
    option = parser.add_argument
    option("files", type=Path, nargs="+", help="graphs in graph6, one a line")
    option("--pairs", choices=["consecutive", "all"], default="all", help="within each file")
    option("--max-nodes", type=count, default=200, help="larger graphs are skipped, as misses")
    parser.set_defaults(layers=8)
    args = parser.parse_args()
    files = {path: list(map(to_data, read_graph6(path))) for path in vars(args).pop("files")}
    for path, graphs in files.items():
        if len(graphs) < 2 or (args.pairs == "consecutive" and len(graphs) % 2):
            parser.error(f"{path} has {len(graphs)} graphs, which do not make {args.pairs} pairs")

    print(f"{'':<14}{'separated':>10}{'pairs':>8}{'skipped':>9}{'copies called different':>25}")
    for kind in args.models:
        for path, graphs in files.items():
            outputs, places = embed(kind, graphs, path.name, args), range(len(graphs))
            in_turn = zip(places[::2], places[1::2], strict=False)
            pairs = list(combinations(places, 2) if args.pairs == "all" else in_turn)
            tried = [(outputs[a], outputs[b]) for a, b in pairs if a in outputs and b in outputs]
            separated = sum(differ(*pair) for pair in tried)
            wrong = sum(
                bool(torch.dist(each[0], each[2]) > MARGIN * rounding(each))
                for each in outputs.values()
            )
            figures = f"{separated:>10}{len(pairs):>8}{len(pairs) - len(tried):>9}{wrong:>25}"
            print(f"{NAMES[kind]:<14}{figures}  {path.name}", flush=True)


if __name__ == "__main__":
    main()
