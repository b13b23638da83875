"""Several signals on the same graphs, as one batch with a copy of the graphs for each."""

from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._batch.graphs import Edges, Graphs
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.reading import read_edges
from pyg_univgnn._batch.tables import Mirror, ids_of, table
from pyg_univgnn._batch.tracing import is_traced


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
    graphs, size = edges.graphs, count * edges.graphs.batch_size
    shifted = (edges.index, graphs.num_rows(1)), (graphs.batch, graphs.batch_size)
    if is_traced():
        index, batch = (repeat_ids(ids, count, shift) for ids, shift in shifted)
        return read_edges("edge_index", index, batch, size, None)
    tuples, owners = (
        Mirror(np.concatenate([ids_of(ids) + t * shift for t in range(count)], axis=-1), {})
        for ids, shift in shifted
    )
    return Edges(tuples.to(graphs.device), Graphs.number(owners, size, graphs.device))
