"""The checks of the arguments on pairs: ``pair_attr``, ``pair_weight`` and ``edge_label_index``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyg_univgnn._batch.arguments import (
    check_devices,
    check_same_graphs,
    check_tuples,
    check_width,
    id_bound,
    implied_nodes,
    require,
)
from pyg_univgnn._batch.batch_scope import LEFT_OUT
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.reading import tuples_in, warn
from pyg_univgnn._batch.signals import refuse_signals, repeat_ids
from pyg_univgnn._batch.tables import alike, ids_of
from pyg_univgnn._batch.tracing import is_symbolic, is_traced
from pyg_univgnn.functional import einsum
from pyg_univgnn.tensor import GraphTensor, check_operands


def check_expected(model: Any, pair_attr: Any, pair_weight: Any, queries: Any) -> None:
    """The call must have those of the three that the model's options ask for, and no others."""
    if queries is not None and model.level != "link":
        raise TypeError(f"level is {model.level!r}, but only 'link' reads edge_label_index")
    if queries is None and model.level == "link":
        raise TypeError("level is 'link', so pass the pairs to score as edge_label_index=")
    if pair_attr is not None:
        _check("pair_attr", pair_attr)
        check_width("pair_attr", pair_attr.values, "pair_dim", model.pair_dim or 0)
    elif model.pair_dim:
        raise TypeError(f"pair_dim is {model.pair_dim}, so pass a GraphTensor as pair_attr=")
    if pair_weight is None:
        return
    if model.state_order > 2:
        raise ValueError(f"state_order is {model.state_order}, but pair_weight needs 2")
    if model.rows != "sum":
        raise TypeError("pair_weight needs norm='layer', as the others count pairs of no weight")
    if model.level == "link":
        raise TypeError("level is 'link', which takes no pair_weight")


def complete(pair_attr: Any, hops: int | None, *arguments: Any) -> tuple[Any, ...]:
    """Return PyG's arguments, with those that ``pair_attr`` makes needless filled in."""
    x, edge_index, *on_edges, batch, batch_size = arguments
    if edge_index is None and (pair_attr is None or hops):
        raise TypeError(
            "edge_index is None, which only a dense model with pair_attr can do without"
        )
    if pair_attr is None:
        return arguments
    _check("pair_attr", pair_attr)
    graphs = pair_attr._graphs
    nodes = graphs.num_rows(1)
    if isinstance(x, Tensor) and x.dim() == 2 and x.size(0) != nodes:
        raise ValueError(f"x has {x.size(0)} rows, but pair_attr is on {nodes} nodes")
    lacks_batch = batch is None or batch is LEFT_OUT
    if x is None and lacks_batch:
        x = pair_attr.values.new_empty(nodes, 0)
    # If pair_attr was built without batch too, edges that look collated are still refused.
    if not graphs.is_assumed:
        batch_size = graphs.batch_size if batch_size is None else batch_size
        # A batch stays cached while its tensor lives, so the cache's own must not be handed in.
        batch = alike(graphs.batch.clone(), graphs.batch) if lacks_batch else batch
    edge_index = graphs.batch.new_empty(2, 0) if edge_index is None else edge_index
    return x, edge_index, *on_edges, batch, batch_size


def check_weight(pair_weight: Any) -> None:
    _check("pair_weight", pair_weight)
    if (channels := pair_weight.values.size(1)) != 1:
        raise ValueError(f"pair_weight has {channels} channels, expected 1")
    if not is_traced() and len(loops := einsum("ii->i", pair_weight).values) and not loops.any():
        warn(
            "pair_weight is 0 on the whole diagonal, through which a node's state enters the "
            "products. Give each node's pair with itself a weight, such as 1."
        )


def check_on_graphs(name: str, pairs: Any, inputs: SparseBatch) -> None:
    """It must be a tensor of order 2 on the batch's graphs."""
    _check(name, pairs)
    check_devices("edge_index", inputs.edges.index, **{name: pairs.values})
    both = f"the nodes and {name}, of which one may have been given no batch,"
    check_same_graphs(inputs.graphs, pairs._graphs, both)


def check_fits(name: str, pairs: GraphTensor, inputs: SparseBatch) -> None:
    """The tensor must be on the batch's graphs, and hold all the pairs that the model keeps."""
    if inputs.signals:
        refuse_signals(name)
    check_on_graphs(name, pairs, inputs)
    is_cut_off = inputs.support is not None and not (is_traced() or inputs.edges.index.size(1))
    if is_cut_off and len(pairs.values) > len(inputs.x):
        warn(
            f"edge_index is empty, so a model with hops reads only the diagonal of {name}. "
            "Join the pairs that it should keep by edges, or build it without hops."
        )
    _check_reach(name, pairs, inputs)


def check_queries(
    queries: Any, inputs: SparseBatch, check: Callable[..., SparseBatch], arguments: tuple[Any, ...]
) -> tuple[SparseBatch, Tensor]:
    """Return the batch, and ``edge_label_index`` with a copy for each signal.

    ``check(*arguments)`` gave the batch. It runs again if the queries show that it has more nodes.
    """
    queries = check_tuples("edge_label_index", queries, 2)
    check_devices("edge_index", inputs.edges.index, edge_label_index=queries)
    # With no x, the last nodes go unseen when a split takes their edges. A local model can add
    # them, but a dense model's answers would change with the number of nodes.
    may_grow = inputs.support is not None and arguments[0] is None and inputs.is_unbatched
    if may_grow and id_bound(queries) > len(inputs.x):
        nodes = implied_nodes("edge_label_index", ids_of(queries), dense=False)
        inputs = check(inputs.x.new_empty(nodes, 0), *arguments[1:])
    if inputs.signals:
        copies = inputs.signals.numel()
        queries = repeat_ids(queries, copies, inputs.x.size(0) // copies)
    return inputs, tuples_in(inputs.graphs, "edge_label_index", queries)


def _check_reach(name: str, pairs: GraphTensor, inputs: SparseBatch) -> None:
    """A local tensor must hold every pair that the model keeps, or those would read as zero."""
    held, kept = pairs._local_pairs, inputs.support
    if held is None or (not is_symbolic() and held == kept):
        return
    if kept is None:
        holds_all, needed = (held.lengths == inputs.graphs.sizes()[inputs.graphs.batch]).all(), ""
    else:
        holds_all = held.locate(kept.index)[1].all()
        needed = f" on its edges with hops={kept.hops} and max_degree={kept.max_degree}"
    require(
        holds_all,
        f"{name} is local, with hops={held.hops}, and lacks some pairs that the model keeps. Build "
        f"it{needed or ' without hops'}, or pass {name}.to_dense() if those pairs are zero",
    )


def _check(name: str, pairs: Any) -> None:
    if not isinstance(pairs, GraphTensor):
        raise TypeError(
            f"{name} is a {type(pairs).__name__}, expected a GraphTensor; build one with "
            f"pair_distances, or with GraphTensor.from_list, from_padded or from_sparse"
        )
    check_operands([pairs])
    if pairs.order != 2:
        raise ValueError(f"{name} has order {pairs.order}, expected 2")
