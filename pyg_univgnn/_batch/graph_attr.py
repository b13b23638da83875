"""Hand the vector of each graph, such as a time step or a temperature, to the graph's nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._batch.arguments import check_devices, check_real
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.tracing import is_symbolic

Encoder = Callable[[Tensor], Tensor]


def append_graph_attr(
    inputs: SparseBatch, graph_attr: Any, graph_dim: int, encoder: Encoder | None
) -> SparseBatch:
    """Return the batch with ``asinh(graph_attr)`` of each node's graph after the node's features.

    That leaves small values almost as they are, and keeps a step of 1000 from drowning the others.
    """
    if graph_attr is None:
        raise TypeError(f"graph_dim is {graph_dim}, so pass graph_attr=")
    if not graph_dim:
        raise TypeError("the call has a graph_attr, so build the model with graph_dim=")
    x = inputs.x
    if isinstance(graph_attr, int | float):  # A single Data holds a number as it was given.
        graph_attr = inputs.edge_weight.new_tensor(graph_attr, dtype=_wide(x))
    values = check_real("graph_attr", graph_attr)
    check_devices("edge_index", inputs.edges.index, graph_attr=values)

    # PyG collates a vector for each graph into one long vector.
    graphs = inputs.graphs.batch_size // inputs.signals.numel()
    if values.dim() < 2:
        values = values.reshape(-1, _flat_width(values, graphs, None if encoder else graph_dim))
    if encoder is not None:
        values = encoder(values.to(x.dtype) if x.dtype.itemsize >= 4 else values)
    _check_shape(values, inputs.signals, graphs, graph_dim)

    # The cast comes last, since a large value may be past the range of half precision.
    rows = values.to(_wide(x)).asinh().to(x.dtype).expand(*inputs.signals, -1, -1)
    rows = rows.flatten(end_dim=-2).index_select(0, inputs.graphs.batch)
    joined = torch.cat([x, rows.to_sparse() if x.is_sparse else rows], dim=1)
    return replace(inputs, x=joined.coalesce() if x.is_sparse else joined)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _flat_width(values: Tensor, graphs: int, width: int | None) -> int:
    """Return the channels in a flat vector, or 1 if it does not divide into rows.

    Traced code does not know the number of graphs, so there an encoder gets one channel.
    """
    if is_symbolic():
        return width or 1
    width = width or values.numel() // max(graphs, 1)
    return width if width and values.numel() == graphs * width else 1


def _check_shape(values: Tensor, signals: torch.Size, graphs: int, graph_dim: int) -> None:
    if is_symbolic():
        torch._check(values.size(-2) == graphs)
    has_rows = is_symbolic() or values.size(-2) == graphs
    if not has_rows or values.size(-1) != graph_dim or values.shape[:-2] not in ((), signals):
        advice = "; pass batch= if there are several graphs" if graphs == 1 else ""
        raise ValueError(
            f"graph_attr has shape {list(values.shape)}, expected [{graphs}, {graph_dim}]: "
            f"a row of graph_dim channels for each graph{advice}"
        )
