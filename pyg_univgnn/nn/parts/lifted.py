"""A hidden tensor of any order that is lifted from a graph and pooled at once, never stored."""

from torch import Tensor

from pyg_univgnn._algebra.plan import plan_hidden
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._ops.hidden import pool_hidden
from pyg_univgnn._ops.mix import mix
from pyg_univgnn._ops.walks import sum_over_walks
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn.layers.linear import EquivariantLinear, Pooled


def pool_lifted(
    graph: GraphInput,
    lift_edges: EquivariantLinear,
    lift_nodes: EquivariantLinear | None,
    act: Activation,
    project: EquivariantLinear,
) -> tuple[Tensor, Tensor]:
    """Return two poolings to the nodes of ``Z = act(lift_edges(edges) + lift_nodes(x))``.

    The first is ``project(Z)``, as ``[N, out_channels]``. The second has the sums of Z over the
    walks that end in each node, side by side for each length from 1 to ``max(order - 1, 1)``.
    :class:`UniversalConv` gives the formula. The graph must keep all pairs, and ``act`` must be
    pointwise, as Z is computed in tiles.

    >>> graph = GraphInput.from_pyg(None, torch.tensor([[0], [1]]))
    >>> lift = EquivariantLinear(1, 4, out_order=3)
    >>> project = EquivariantLinear(4, 5, in_order=3, out_order=1)
    >>> [rows.shape for rows in pool_lifted(graph, lift, None, torch.relu, project)]
    [torch.Size([2, 5]), torch.Size([2, 8])]
    """
    if graph.hops is not None:
        raise ValueError(f"graph has hops={graph.hops}, but pool_lifted needs all pairs")
    edges, order = graph._batch.edges, lift_edges.out_order
    graphs, plan = edges.graphs, plan_hidden(2, order, 1)
    terms = lift_edges._terms(graph.scatter(edges=graph.edge_features))
    if lift_nodes is not None:
        terms = terms + lift_nodes._terms(graph.on_nodes(graph.x))
    pieces = mix(plan.broadcast, graphs, terms, plan.in_rank)
    del terms  # In inference, this frees the dense tensor of the edges.
    pooled = pool_hidden((2, order, 1), graphs, act, pieces, project.aggr)
    projected = project(Pooled(pooled, graphs)).values
    walks = sum_over_walks(order, edges, act, pieces, graph.edge_weight)
    return projected, graphs.unpack(walks, 1)
