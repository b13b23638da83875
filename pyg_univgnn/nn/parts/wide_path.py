"""Wide node features beside a narrow state on pairs, and what passes between the two."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch.nn.functional import dropout

from pyg_univgnn._algebra.options import check_choice, check_dropout
from pyg_univgnn._batch.precision import squared_lengths
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional import einsum, fused
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import GainLinear, rescale
from pyg_univgnn.nn.parts.linears import Affine
from pyg_univgnn.nn.parts.pooling import ROW_POOLINGS, pool_rows
from pyg_univgnn.tensor import GraphTensor

RESTART = 0.1
"""The share of a node's first state that comes back in each layer, as in APPNP."""

FREE = 0.8
"""The share of a node's update that is free if its features are strong, and else left out."""

FAINT = 0.06
"""The mean square below which a node's features count as faint. One-hot atoms are near it."""


class NodeUpdate(Part):
    """What the pairs add to a node: ``bound * tanh(u) + free * u``.

    Here u is ``Linear(act(own + Linear(rows)))``. Without the bound, it learns the few labels of a
    citation graph by heart before message passing has learned anything. With the bound alone, large
    targets saturate the tanh, and learning stops. Call it inside ``fused``, to run in one pass.

    Shapes:
        - **input:** ``own [n, width]``, ``rows [n, row_channels]``, ``bound [n, 1]`` and optionally
          ``free [n, 1]``, for each graph
        - **output:** ``[n, out_channels]``

    >>> graph = GraphInput.from_pyg(torch.randn(2, 4), torch.tensor([[0], [1]]))
    >>> nodes = graph.on_nodes(graph.x)
    >>> NodeUpdate(4, 4, 8)(nodes, nodes, NodeUpdate.bound(graph))
    GraphTensor(order=1, graphs=1, nodes=2, channels=8)
    """

    _options = ("act",)

    def __init__(
        self, row_channels: int, width: int, out_channels: int, *, act: str | Activation = "relu"
    ) -> None:
        super().__init__()
        self.lin_pairs, self.act = Linear(row_channels, width, bias=False), find_activation(act)
        self.lin_out = Linear(width, out_channels)

    def forward(
        self,
        own: GraphTensor,
        rows: GraphTensor,
        bound: GraphTensor,
        free: GraphTensor | None = None,
    ) -> GraphTensor:
        hidden = (own + rows.to(own.dtype).apply(self.lin_pairs)).apply(self.act)
        update = hidden.apply(self.lin_out)
        bounded = update.apply(torch.tanh) * bound
        return (bounded if free is None else bounded + update * free).to(own.dtype)

    @staticmethod
    def bound(graph: GraphInput) -> GraphTensor:
        """Return the root mean square of each node's features, with a floor for few of them."""
        share = 1 / (1 + graph.x.size(1))
        return graph.on_nodes(((squared_lengths(graph.x) + share) * share).sqrt())


def strength(bound: GraphTensor) -> GraphTensor:
    """Return nearly 1 where ``NodeUpdate.bound`` shows strong features, and else nearly 0."""
    return bound.apply(lambda size: torch.sigmoid(4 * (size.square() / FAINT).log()))


class Start(NamedTuple):
    """The first state of a :class:`WidePath`, and what all its layers read besides."""

    graph: GraphInput
    nodes: GraphTensor
    restart: GraphTensor
    matrix: GraphTensor
    bound: GraphTensor
    free: GraphTensor | None


class WidePath(Part):
    """Message passing on wide node features, which trade with the pairs in each layer.

    Call :meth:`start` once. In each layer, call :meth:`write`, then the block, then this module.
    Last, call :meth:`finish`.

    Args:
        in_channels: Channels of ``x``.
        node_channels: Channels of the path.
        pair_channels: Channels of the pairs.
        num_layers: How many layers.
        rows: As in :func:`pool_rows`.
        ends_in_pairs: Whether ``finish`` adds both nodes to each pair, for a head on pairs.
        adapts: Whether a node's update is mostly free if its features are strong, and a fifth of
            their size if they are faint, as bags of words are. If not, their size is its bound.
        dropout: The probability of dropping an entry of the first state, or of an update.
        act: A name that PyG resolves, ``"cos"``, or a callable.

    Shapes:
        - **input:** ``pairs [n, n, pair_channels]``, ``nodes [n, node_channels]`` for each graph
        - **output:** the new ``nodes``

    Attributes:
        lin_in: The map of 1 and ``x`` to the first state.
        lin_ends: For each layer, the map from the nodes to the pairs. ``finish`` uses ``lin_last``.
        lin_own: With ``updates``, each layer's MLP of a node and of its row.

    >>> graph = GraphInput.from_pyg(None, torch.tensor([[0], [1]]))
    >>> start = (path := WidePath(0, 64, 1, num_layers=1)).start(graph)
    >>> pairs = path.write(0, graph.to_tensor(), start.nodes)
    >>> path(0, pairs, start.nodes, start)
    GraphTensor(order=1, graphs=1, nodes=2, channels=64)
    """

    _options = "act", "rows", "adapts"

    def __init__(
        self,
        in_channels: int,
        node_channels: int,
        pair_channels: int,
        num_layers: int,
        *,
        rows: str = "mean",
        ends_in_pairs: bool = False,
        adapts: bool = True,
        dropout: float = 0.0,
        act: str | Activation = "relu",
    ) -> None:
        super().__init__()
        wide, narrow, layers = node_channels, pair_channels, range(num_layers)
        self.rows, self.dropout = check_choice("rows", rows, ROW_POOLINGS), check_dropout(dropout)
        self.adapts = bool(adapts)
        self.act, self.lin_in = find_activation(act), Affine(in_channels, [wide], gains=[1])
        self.lin_ends = ModuleList(GainLinear(wide, narrow, 0.3, bias=False) for _ in layers)
        self.lin_last = Linear(wide, 2 * narrow, bias=False) if ends_in_pairs else None
        self.lin_own = ModuleList(Linear(wide, wide) for _ in layers)
        self.updates = ModuleList(NodeUpdate(2 * narrow, wide, wide, act=self.act) for _ in layers)
        self._scale_weights()

    def reset_parameters(self) -> None:
        """Draw all the weights again."""
        super().reset_parameters()
        self._scale_weights()

    def _scale_weights(self) -> None:
        # A path that does not end in the pairs can be their only way to the output.
        for update in self.updates if self.lin_last is None else ():
            rescale(getattr(update, "lin_pairs", None), 6)

    def start(self, graph: GraphInput) -> Start:
        """Return a record whose ``nodes`` are the first state. Each layer takes that record."""
        nodes = self._drop(graph.on_nodes(self.act(self.lin_in(graph.x))))
        matrix = (1 - RESTART) * graph.gcn_matrix()
        bound, free = NodeUpdate.bound(graph), None
        if self.adapts:
            bound, free = (1 - FREE) * bound, FREE * strength(bound)
        return Start(graph, nodes, RESTART * nodes, matrix, bound, free)

    def write(self, layer: int, pairs: GraphTensor, nodes: GraphTensor) -> GraphTensor:
        """Return the pairs, with a map of node j added to each (i, j)."""
        return pairs + einsum("j->ij", self._ends(layer, nodes))

    @fused
    def _ends(self, layer: int, nodes: GraphTensor) -> GraphTensor:
        """Free nodes grow as large as the targets, and without a bound would drown the pairs."""
        ends = nodes.apply(self.lin_ends[layer])
        return ends.apply(torch.tanh) * 0.5 if self.adapts else ends

    @fused
    def forward(
        self, layer: int, pairs: GraphTensor, nodes: GraphTensor, start: Start
    ) -> GraphTensor:
        """Return the nodes, after each has read its neighbours and its row."""
        messages = einsum("ij,j->i", start.matrix, nodes).to(nodes.dtype)
        rows = pool_rows(start.graph, pairs, self.rows)
        own = nodes.apply(self.lin_own[layer])
        update = self.updates[layer](own, rows, start.bound, start.free)
        return messages + start.restart + self._drop(update)

    def finish(self, pairs: GraphTensor, nodes: GraphTensor) -> GraphTensor:
        """Return the last layer's pairs. With ``ends_in_pairs``, each gets maps of its nodes."""
        if self.lin_last is None:
            return pairs
        first, second = map(nodes.with_values, self.lin_last(nodes.values).chunk(2, dim=1))
        return pairs + einsum("i->ij", first) + einsum("j->ij", second)

    def weights_of(self, layer: int) -> list[Tensor]:
        """Return the weights that one layer reads."""
        parts = self.lin_ends[layer], self.lin_own[layer], self.updates[layer]
        return [weight for part in parts for weight in part.parameters()]

    def _drop(self, nodes: GraphTensor) -> GraphTensor:
        if not (self.training and self.dropout):
            return nodes
        return nodes.apply(partial(dropout, p=self.dropout))
