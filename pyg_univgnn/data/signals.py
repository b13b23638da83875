"""Several signals on the same graphs, as one batch with a copy of the graphs for each."""

from typing import NoReturn

import torch
from torch import Tensor

from pyg_univgnn.data.graphs import Edges, Graphs
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.data.reading import read_edges
from pyg_univgnn.data.tables import table
from pyg_univgnn.data.tracing import is_traced


def copy_for_signals(inputs: SparseBatch) -> SparseBatch:
    """The graphs, nodes and edges of one signal come before those of the next."""
    if not (signals := inputs.signals):
        return inputs
    return SparseBatch(
        _copies(inputs.edges, signals.numel()),
        inputs.x.flatten(end_dim=-2),
        inputs.edge_weight.repeat(signals.numel()),
        inputs.edge_attr.expand(*signals, -1, -1).flatten(end_dim=-2),
        signals,
        is_weighted=inputs.is_weighted,
    )


def split_signals(rows: Tensor, signals: torch.Size) -> Tensor:
    """An output for those copies, with the leading axes of ``x``."""
    return rows.unflatten(0, (*signals, rows.size(0) // signals.numel())) if signals else rows


def refuse_signals(option: str, otherwise: str = "") -> NoReturn:
    raise ValueError(
        f"x has shape [..., N, C], but the GraphTensor of {option} has no axis for signals; "
        f"call the model once for each{otherwise}"
    )


def repeat_ids(ids: Tensor, count: int, shift: int) -> Tensor:
    """``count`` copies along the last axis, each ``shift`` above the one before."""
    shifts = torch.arange(count, device=ids.device).unsqueeze(1) * shift
    return (ids.unsqueeze(-2) + shifts).flatten(-2)


@table
def _copies(edges: Edges, count: int) -> Edges:
    graphs = edges.graphs
    batch = repeat_ids(graphs.batch, count, graphs.batch_size)
    index = repeat_ids(edges.index, count, graphs.num_rows(1))
    if is_traced():
        return read_edges("edge_index", index, batch, count * graphs.batch_size, None)
    return Edges(index, Graphs.number(batch, count * graphs.batch_size))
