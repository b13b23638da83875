"""Predict the held-out links of an undirected graph, beside a count of common neighbours."""

import argparse
import re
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

# A spreadsheet's errors, such as #N/A, #DIV/0! and ####, are cells and not comments.
COMMENT = re.compile(r"%.*|#(?!N/|NV\b|[^\sa-z]+[!?]|#+[,;\t]\d).*")
INTEGER = re.compile(r"[+-]?\d+(\.0*)?")


def read_rows(path: Path, delimiter: str | None) -> dict[int, list[str]]:
    """The cells of each line that has any, by the line's number."""
    try:
        with np.lib.npyio.DataSource().open(str(path), "rt", encoding="utf-8-sig") as file:
            lines = [COMMENT.sub("", line.rstrip("\n")) for line in file]
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    rows, width = {}, max((len(line.split()) for line in lines), default=0)
    for number, line in enumerate(lines, 1):
        # In a short line, two spaces or tabs in a row may stand around an empty cell.
        has_gap = delimiter is None and len(line.split()) < width
        cells = re.split(r"\s", line) if has_gap else line.split(delimiter)
        rows[number] = [cell.strip(' \t"') for cell in cells]
    return {number: cells for number, cells in rows.items() if any(cells)}


def starts_with_index(rows: list[list[str]]) -> bool:
    """Whether the rows could be an index and two ids, as well as two ids and a weight."""
    triples = [row[:3] for row in rows if len(row) > 2]
    fractions = sum(bool(re.search(r"\.0*[1-9]", row[2])) for row in triples)
    if len({row[2] for row in triples}) < 2 or 2 * fractions > len(triples):
        return False  # The third column is absent, constant or fractional, so it holds no ids.
    # An index never repeats, or mostly counts up, or has less in common with the ids than they do.
    first, second, third = (set(column) for column in zip(*triples, strict=True))
    numbers = [float(row[0]) for row in triples if INTEGER.fullmatch(row[0])]
    counts_up = (np.diff(numbers) > 0).sum() > 0.9 * len(triples)
    before, after = (len(second & other) / len(second | other) for other in (first, third))
    return len(first) == len(triples) or counts_up or after > before + 0.3


def read_edges(path: Path, delimiter: str | None, columns: list[int] | None = None) -> np.ndarray:
    """The ids ``[2, E]`` in two columns, counted from 1. By default they are the first two."""
    if not (rows := read_rows(path, delimiter)):
        raise SystemExit(f"{path} has no edges")
    number, top = next(iter(rows.items()))
    has_names = all(re.match(r"$|[^\W\d]", cell) for cell in top) and len(set(top)) > 1
    has_numbers = top == ["", *map(str, range(len(top) - 1))]  # Pandas numbers unnamed columns.
    if has_names or has_numbers:
        del rows[number]
        named = [place for place, name in enumerate(top, 1) if name and "Unnamed" not in name]
        is_plain = len(named) == 2 and all(len(row) <= len(top) for row in rows.values())
        found = named if is_plain else None
    else:
        found = None if starts_with_index(list(rows.values())) else [1, 2]
    if not (columns := columns or found):
        raise SystemExit(
            f"{path}, line {number}: which two columns of {top} hold the ids? Pass --columns 2 3 "
            "if the first is an index, as pandas writes one, or --columns 1 2 if it holds ids. "
            "Put '# ' before a title"
        )
    edges = []
    for number, row in rows.items():
        cells = [row[place - 1] if 0 < place <= len(row) else "" for place in columns]
        if not all(map(INTEGER.fullmatch, cells)):
            raise SystemExit(
                f"{path}, line {number}: expected two integer ids, not {cells}. Correct the line "
                "or put '# ' before it. Check --delimiter too, which is white space by default"
            )
        edges.append([int(cell.partition(".")[0]) for cell in cells])
    if not edges:
        raise SystemExit(f"{path} has a header, but no edges")
    return np.array(edges, dtype=object).T  # Ids may be too long for 64 bits.


def score(model: KroneckerGNN, data: Data) -> Tensor:
    """The model tells (i, j) from (j, i), and this graph does not."""
    both_ways = torch.cat([data.edge_label_index, data.edge_label_index.flip(0)], dim=1)
    scores = model(data.x, data.edge_index, batch=None, edge_label_index=both_ways)
    return scores.view(2, -1).mean(0)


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
    option("--columns", type=int, nargs=2, help="of the two ids, counted from 1")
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
        ids = read_edges(args.file, args.delimiter, args.columns)
        edges = torch.from_numpy(np.unique(ids, return_inverse=True)[1].reshape(ids.shape))
    edges = to_undirected(remove_self_loops(edges)[0])
    if edges.size(1) < 40 or args.epochs < 1:
        parser.error("the graph needs at least 20 edges, and --epochs must be at least 1")
    features = torch.empty(int(edges.max()) + 1, 0)  # Those of your nodes would go here.
    graph = Data(features, edges)
    split = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, val, test = (each.to(args.device) for each in split(graph))

    model = KroneckerGNN(graph.x.size(1), args.width, args.layers, 1, level="link", hops=args.hops)
    fit(model.to(args.device), train, val, args)
    print(f"{'':<20}test AUC")
    print(f"{'common neighbours':<20}{auc(common_neighbours(test), test):8.1f}")
    print(f"{'KroneckerGNN':<20}{auc(score(model, test), test):8.1f}")


if __name__ == "__main__":
    main()
