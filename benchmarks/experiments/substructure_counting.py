"""Count five small patterns in graphs, as in Chen, Chen, Villar and Bruna (2020), beside GIN.

By default the first 30% of the graphs train, the next 20% choose the epoch, and the rest test.
"""

import csv
import sys
from pathlib import Path

import networkx as nx
import torch
from torch import Tensor
from torch.nn.functional import mse_loss, one_hot
from torch_geometric.data import Data

from benchmarks.experiments.deep.graph6 import read_graph6, read_lines, to_data
from benchmarks.experiments.deep.options import count, training_options
from benchmarks.experiments.deep.training import Task, compare, error_over_variance

SPLITS = "train", "val", "test"
PATTERNS = "star", "triangle", "tailed_triangle", "chordal_cycle", "attributed_triangle"


def count_patterns(graph: nx.Graph) -> Tensor:
    """A star has three leaves. The tailed triangle and the chordal cycle of four are induced.

    An attributed triangle has exactly two odd-numbered nodes.
    """
    edges = torch.from_numpy(nx.to_numpy_array(graph, range(len(graph))))
    degrees, odd = edges.sum(1), torch.arange(len(graph), dtype=edges.dtype) % 2
    triangles = torch.einsum("ij,jk,ki->ijk", edges, edges, edges)
    apart = 1 - edges - torch.eye(len(graph))
    counts = [
        (degrees * (degrees - 1) * (degrees - 2)).sum() / 6,
        triangles.sum() / 6,
        (triangles * torch.einsum("il,jl,kl->ijk", edges, apart, apart)).sum() / 2,
        (triangles * torch.einsum("il,jl,kl->ijk", edges, edges, apart)).sum() / 4,
        torch.einsum("ijk,i,j,k->", triangles, odd, odd, 1 - odd) / 2,
    ]
    return torch.stack(counts).float()


def labelled(graph: nx.Graph) -> Data:
    data = to_data(graph)
    data.x = one_hot(torch.arange(len(graph)) % 2, 2).float()
    data.y = count_patterns(graph).unsqueeze(0)
    return data


def read_splits(path: Path, graphs: int) -> list[str]:
    """The column ``split`` of a CSV with a row for each graph."""
    needs = f"{path} needs commas, and a column 'split' with one of {SPLITS} for each graph"
    column, splits, rows = None, [], csv.reader(read_lines(path), skipinitialspace=True)
    for row in rows:
        cells = [cell.strip().lower() for cell in row]
        if not any(cells):
            continue
        if column is None and cells.count("split") == 1:
            column = cells.index("split")
        elif column is not None and column < len(cells) and cells[column] in SPLITS:
            splits.append(cells[column])
        else:
            sys.exit(f"{needs}. Line {rows.line_num} is {','.join(row)[:80]!r}")
    if len(splits) != graphs or set(splits) != set(SPLITS):
        sys.exit(f"{needs}. It has {len(splits)} rows for {graphs}, with {sorted(set(splits))}")
    return splits


def main() -> None:
    parser = training_options(__doc__, epochs=100)
    parser.add_argument("--file", type=Path, help="graphs in graph6, in place of random ones")
    parser.add_argument("--graphs", type=count, default=5000, help="to draw from G(10, 0.3)")
    parser.add_argument("--splits", type=Path, help="CSV whose column 'split' places each graph")
    args = parser.parse_args()
    drawn = (nx.gnp_random_graph(10, 0.3, hash((args.seed, g))) for g in range(args.graphs))
    graphs = [labelled(graph) for graph in (read_graph6(args.file) if args.file else drawn)]
    tenths = (10 * place // len(graphs) for place in range(len(graphs)))
    in_turn = [SPLITS[(tenth >= 3) + (tenth >= 5)] for tenth in tenths]
    names = read_splits(args.splits, len(graphs)) if args.splits else in_turn
    splits = [[g for g, name in zip(graphs, names, strict=True) if name == each] for each in SPLITS]
    for place, pattern in enumerate(PATTERNS):
        if any(len({graph.y[0, place].item() for graph in split}) < 2 for split in splits):
            parser.error(f"the count of {pattern} must vary in each split; give more graphs")
    task = Task(*splits, "graph", mse_loss, error_over_variance)
    compare(task, "Test MSE / variance", PATTERNS, args)


if __name__ == "__main__":
    main()
