"""The checks of a model's argument ``pair_attr``."""

from typing import Any

from torch import Tensor

from pyg_univgnn.data.arguments import check_devices, check_same_graphs, check_width
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.data.reading import warn
from pyg_univgnn.data.tracing import is_traced
from pyg_univgnn.nn.node_path import on_pairs_of
from pyg_univgnn.tensor import GraphTensor, check_operands


def complete(
    pair_attr: Any, pair_dim: int | None, hops: int | None, *given: Any
) -> tuple[Any, ...]:
    """PyG's arguments, with those that ``pair_attr`` makes needless filled in."""
    x, edge_index, *on_edges, batch, batch_size = given
    if pair_attr is None and pair_dim:
        raise TypeError(f"pair_dim is {pair_dim}, so pass a GraphTensor as pair_attr=")
    if edge_index is None and (pair_attr is None or hops):
        raise TypeError(
            "edge_index is None, which only a dense model with pair_attr can do without"
        )
    if pair_attr is None:
        return given
    _check(pair_attr, pair_dim or 0)
    graphs = pair_attr._graphs
    nodes = graphs.num_rows(1)
    if isinstance(x, Tensor) and x.dim() == 2 and x.size(0) != nodes:
        raise ValueError(f"x has {x.size(0)} rows, but pair_attr is on {nodes} nodes")
    if x is None and batch is None:
        x = pair_attr.values.new_empty(nodes, 0)
    # One graph is left unsaid, so that edges which look collated still give their warning.
    if is_traced() or graphs.batch_size != 1:
        batch_size = graphs.batch_size if batch_size is None else batch_size
        batch = graphs.batch if batch is None else batch
    edge_index = graphs.batch.new_empty(2, 0) if edge_index is None else edge_index
    return x, edge_index, *on_edges, batch, batch_size


def rows(pair_attr: GraphTensor, inputs: SparseBatch) -> Tensor:
    check_devices("edge_index", inputs.edges.index, pair_attr=pair_attr.values)
    check_same_graphs(
        inputs.graphs,
        pair_attr._graphs,
        "the nodes and pair_attr, which may have been built without batch,",
    )
    is_cut_off = inputs.support is not None and not (is_traced() or inputs.edges.index.size(1))
    if is_cut_off and len(pair_attr.values) > len(inputs.x):
        warn(
            "edge_index is empty, so a model with hops reads only the diagonal of pair_attr. "
            "Join the pairs that it should keep by edges, or build it without hops."
        )
    return on_pairs_of(inputs, pair_attr).to(inputs.x.dtype)


def _check(pair_attr: Any, pair_dim: int) -> None:
    if not isinstance(pair_attr, GraphTensor):
        raise TypeError(
            f"pair_attr is a {type(pair_attr).__name__}, expected a GraphTensor; build one with "
            f"pair_distances, or with GraphTensor.from_list, from_padded or from_sparse"
        )
    check_operands([pair_attr])
    if pair_attr.order != 2:
        raise ValueError(f"pair_attr has order {pair_attr.order}, expected 2")
    check_width("pair_attr", pair_attr.values, "pair_dim", pair_dim)
