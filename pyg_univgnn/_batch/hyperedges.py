"""Unordered hyperedges, from PyG's incidence lists to the entries of a symmetric tensor."""

from dataclasses import replace
from itertools import permutations
from math import factorial

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._batch.arguments import id_bound
from pyg_univgnn._batch.graphs import Edges, Graphs
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.pyg_arguments import SparseBatch


def group_incidences(incidences: Tensor, graphs: Graphs, order: int) -> Tensor:
    """Return the ``[order, M]`` nodes of each hyperedge, from ``(node, hyperedge id)`` columns.

    A plain ``Data`` offsets the ids by its number of nodes when it is collated, which leaves gaps
    or gives two graphs one id. So unless the ids run from 0 to M - 1, they count within each graph.
    """
    nodes, ids = incidences
    distinct, ranks = ids.unique(return_inverse=True)
    keys = graphs.batch[nodes] * len(distinct) + ranks  # Equal within a hyperedge of one graph.
    _, hyperedges, sizes = keys.unique(return_inverse=True, return_counts=True)
    if len(odd := (sizes != order).nonzero()):
        column = (hyperedges == odd[0]).nonzero()[0]
        hint = "If these are several graphs, pass batch=batch. " if len(graphs.key) == 1 else ""
        raise ValueError(
            f"hyperedge {int(ids[column])} of edge_index has {int(sizes[odd[0]])} nodes in graph "
            f"{int(graphs.batch[nodes[column]])}, expected {order}. {hint}Only uniform "
            f"hypergraphs are tensors: every hyperedge needs as many nodes as order, with the "
            f"nodes in row 0 and their hyperedges in row 1"
        )
    consecutive = len(sizes) == len(distinct) == id_bound(ids)
    if consecutive:
        _refuse_shifted_nodes(nodes, graphs, order)
    return nodes[(ids if consecutive else keys).argsort(stable=True)].view(-1, order).t()


def _refuse_shifted_nodes(nodes: Tensor, graphs: Graphs, order: int) -> None:
    """Raise an error if PyG seems to have collated these hypergraphs wrongly.

    ``HyperGraphData`` overlooks isolated last nodes if it has as many hyperedges as nodes. The
    later graphs' ids are then too low, which leaves the batch's last node isolated too.
    """
    ids, graph_of_node, sizes = graphs.batch.unique(return_inverse=True, return_counts=True)
    incidences = torch.bincount(graph_of_node[nodes], minlength=len(sizes))
    last_is_isolated = ~torch.isin(sizes.cumsum(0) - 1, nodes)
    miscounted = (incidences == order * sizes) & last_is_isolated & last_is_isolated[-1:]
    if len(suspects := (miscounted & (incidences.cumsum(0) < len(nodes))).nonzero()):
        raise ValueError(
            f"graph {int(ids[suspects[0]])} has as many hyperedges as nodes, and its last node is "
            f"in none. If it was a HyperGraphData, PyG has put the hyperedges of later graphs on "
            f"the wrong nodes; hold edge_index in a plain Data, which collates it correctly. "
            f"If the nodes are right, pass them to from_hyperedges"
        )


def check_distinct(index: Tensor) -> None:
    nodes = index.sort(0).values
    if len(repeats := (nodes[1:] == nodes[:-1]).t().nonzero()):
        column, place = repeats[0].tolist()
        raise ValueError(
            f"hyperedge {column} of edge_index lists node {int(nodes[place, column])} twice, "
            f"expected {len(index)} different nodes. If its rows are the hyperedges, pass "
            f"edge_index.t(). For an incidence list use from_incidence, and for ordered tuples, "
            f"which may repeat a node, from_sparse"
        )


def in_every_order(inputs: SparseBatch) -> SparseBatch:
    """Return the batch with a copy of each hyperedge for every order of its nodes."""
    index, census = inputs.edges.index, inputs.graphs.census
    order, count = index.shape
    if not count:
        return inputs
    # Each copy has its features, a few copies of its ids, and the row that it goes to.
    size = inputs.x.element_size() * (1 + inputs.edge_attr.size(1)) + 8 * (4 * order + 2)
    cost = Cost(memory=factorial(order) * count * size)
    what = f"listing {count} hyperedges of {order} nodes in every order"
    check_cost(cost, what, census, gauge=gauge_of(index.device))
    orders = torch.tensor(list(permutations(range(order))), device=index.device)
    return replace(
        inputs,
        edges=Edges(index[orders.t()].flatten(1), inputs.graphs),
        edge_weight=inputs.edge_weight.repeat(len(orders)),
        edge_attr=inputs.edge_attr.repeat(len(orders), 1),
    )
