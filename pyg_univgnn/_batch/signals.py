"""Run several *signals*, the leading axes of ``x [..., N, C]``, as copies of the same graphs."""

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
    """Return a batch in which the graphs, nodes and edges of each signal follow the last one's."""
    if not (signals := inputs.signals):
        return inputs
    return SparseBatch(
        _copies(inputs.edges, signals.numel()),
        inputs.x.flatten(end_dim=-2),
        inputs.edge_weight.repeat(signals.numel()),
        inputs.edge_attr.expand(*signals, -1, -1).flatten(end_dim=-2),
        signals,
        is_weighted=inputs.is_weighted,
        num_targets=inputs.num_targets,
    )


def split_signals(rows: Tensor, signals: torch.Size) -> Tensor:
    """Return the output of such a batch with the leading axes of ``x``."""
    return rows.unflatten(0, (*signals, rows.size(0) // signals.numel())) if signals else rows


def refuse_signals(option: str, otherwise: str = "") -> NoReturn:
    raise ValueError(
        f"x has shape [..., N, C], but the GraphTensor of {option} has no axis for signals; "
        f"call the model once for each{otherwise}"
    )


def repeat_ids(ids: Tensor, count: int, shift: int) -> Tensor:
    """Return ``count`` copies along the last axis, each ``shift`` above the one before."""
    shifts = torch.arange(count, device=ids.device).unsqueeze(1) * shift
    return (ids.unsqueeze(-2) + shifts).flatten(-2)


@table
def _copies(edges: Edges, count: int) -> Edges:
    graphs, batch_size = edges.graphs, count * edges.graphs.batch_size
    shifted = (edges.index, graphs.num_rows(1)), (graphs.batch, graphs.batch_size)
    if is_traced():
        index, batch = (repeat_ids(ids, count, shift) for ids, shift in shifted)
        return read_edges("edge_index", index, batch, batch_size, None)
    tuples, graph_ids = (  # On the host, since a device would have to send the result back.
        Mirror(np.concatenate([ids_of(ids) + copy * shift for copy in range(count)], axis=-1), {})
        for ids, shift in shifted
    )
    return Edges(tuples.to(graphs.device), Graphs.number(graph_ids, batch_size, graphs.device))
