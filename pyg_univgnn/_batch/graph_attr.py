"""Hand the vector of each graph, such as a time step or a temperature, to the graph's nodes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._batch.arguments import check_devices, check_real
from pyg_univgnn._batch.pyg_arguments import SparseBatch


def append_graph_attr(inputs: SparseBatch, graph_attr: Any, graph_dim: int) -> SparseBatch:
    """Return the batch with ``asinh(graph_attr)`` of each node's graph after the node's features.

    That leaves small values almost as they are, and keeps a step of 1000 from drowning the others.
    """
    if graph_attr is None:
        raise TypeError(f"graph_dim is {graph_dim}, so pass graph_attr=")
    if not graph_dim:
        raise TypeError("the call has a graph_attr, so build the model with graph_dim=")
    x, values = inputs.x, _one_row_each(inputs, check_real("graph_attr", graph_attr), graph_dim)
    check_devices("edge_index", inputs.edges.index, graph_attr=values)
    # A cast comes last, since a large value may be past the range of half precision.
    wide = values.to(torch.promote_types(x.dtype, torch.float32))
    rows = wide.asinh().to(x.dtype).index_select(0, inputs.graphs.batch)
    joined = torch.cat([x, rows.to_sparse() if x.is_sparse else rows], dim=1)
    return replace(inputs, x=joined.coalesce() if x.is_sparse else joined)


def _one_row_each(inputs: SparseBatch, values: Tensor, graph_dim: int) -> Tensor:
    """Return a row for each graph. With several signals, each has its own copy of the graphs."""
    graphs = inputs.graphs.batch_size // inputs.signals.numel()
    # PyG collates a vector for each graph into one long vector.
    if values.dim() < 2 and values.numel() == graphs * graph_dim:
        values = values.reshape(graphs, graph_dim)
    if values.shape not in ((graphs, graph_dim), (*inputs.signals, graphs, graph_dim)):
        advice = "; pass batch= if there are several graphs" if graphs == 1 else ""
        raise ValueError(
            f"graph_attr has shape {list(values.shape)}, expected [{graphs}, {graph_dim}]: "
            f"a row of graph_dim channels for each graph{advice}"
        )
    return values.expand(*inputs.signals, -1, -1).flatten(end_dim=-2)
