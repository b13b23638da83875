"""Each recipe, with the data that it runs on."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.recipes import graphs, links, nodes
from benchmarks.recipes.loop import Scores


class Row(NamedTuple):
    recipe: Callable[..., Scores]
    """Takes ``wrap``, the data, and optionally ``epochs``."""
    load: Callable[[], Any]
    score: str
    file: Path | None = None
    """What the user must bring, since PyG cannot download it."""


def find_rows(root: Path) -> dict[str, Row]:
    cora, regular = partial(nodes.citations, root), graphs.regular_graphs
    plays = root / "lastfm" / "train.txt.gz"
    rows = {
        "gcn-cora": Row(nodes.gcn, cora, "accuracy"),
        "gat-cora": Row(nodes.gat, cora, "accuracy"),
        "sage-cora": Row(nodes.sage, cora, "accuracy"),
        "link-pred-cora": Row(links.link_pred, cora, "AUC"),
        "autoencoder-cora": Row(links.autoencoder, cora, "AUC"),
        "gin-proteins": Row(graphs.gin, partial(graphs.tu_set, root, "PROTEINS"), "accuracy"),
        "gin-bbbp": Row(graphs.gin, partial(graphs.bbbp, root), "accuracy"),
        "hetero-lastfm": Row(links.bipartite, partial(links.listeners, plays), "AUC", plays),
        "gine-zinc-4000": Row(
            partial(graphs.gine, epochs=12), partial(graphs.zinc, root, 4000), "MAE"
        ),
        "gine-zinc": Row(graphs.gine, partial(graphs.zinc, root), "MAE"),
    }
    for name in "Minesweeper", "Tolokers":
        load = partial(nodes.heterophilous, root, name)
        rows[f"sage-{name.lower()}"] = Row(nodes.residual_sage, load, "AUC")
    for name, scale, shift in ("y", 1, 0), ("10y", 10, 0), ("y+10", 1, 10):
        load = partial(regular, scale, shift)
        rows[f"triangles-{name}"] = Row(graphs.triangles, load, "MSE / variance")
    return rows
