"""From a model's states to a score for any two nodes, whether or not it keeps their pair."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch.nn.functional import dropout, layer_norm

from pyg_univgnn._algebra.options import check_dropout
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._recompute import in_turns
from pyg_univgnn.functional import einsum, product_at, row_norm, widen
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import GainLinear
from pyg_univgnn.nn.parts.linears import Affine
from pyg_univgnn.nn.parts.pooling import pool_rows
from pyg_univgnn.tensor import GraphTensor

QUERIES, PAIRS_PER_QUERY = 2**14, 64
"""How many queries one turn answers. A turn also passes over the pairs, so many pairs raise it."""

STEPS = 3
"""The steps of message passing before the features of two nodes are compared."""

TRUST, FEW = 8, 16
"""What a cosine of 1 adds to a score if features are many, and how many give half of that."""

PRODUCT_EPS = 16
"""The epsilon of the product's layer norm. Small sums pass almost linearly, so they still count."""


class LinkHead(Part):
    """Scores each column (i, j) of ``graph.edge_label_index``.

    An MLP reads the pair's own state, both of its nodes, and the cosine between their features,
    which is also added to the score.

    Args:
        in_channels: Channels of ``x``.
        channels: Channels of the pairs.
        node_channels: Channels of the wide path, or 0.
        out_channels: Channels of a score.
        is_local: Whether the pairs are local. The MLP then also reads the entry (i, j) of a matrix
            product, which reaches twice as far as they do.
        dropout: The probability of dropping an entry of the MLP's first layer.
        act: A name that PyG resolves, ``"cos"``, or a callable.

    Shapes:
        - **input:** as in :class:`NodeHead`
        - **output:** ``[M, out_channels]``

    Attributes:
        likeness: Gives the directions between which the cosine is taken.
        lin_factors: The map to the two factors of the product.
        lin_ends: The MLP's first layer on the two nodes. ``scorer`` is the rest of the MLP.

    >>> edge_index = torch.tensor([[0, 1], [1, 2]])
    >>> graph = GraphInput.from_pyg(None, edge_index, edge_label_index=torch.tensor([[0], [2]]))
    >>> LinkHead(0, 1, 0, 1)(graph, [graph.to_tensor()]).shape
    torch.Size([1, 1])
    """

    _options = ("act",)

    def __init__(
        self,
        in_channels: int,
        channels: int,
        node_channels: int,
        out_channels: int,
        *,
        is_local: bool = False,
        dropout: float = 0.0,
        act: str | Activation = "relu",
    ) -> None:
        super().__init__()
        self.dropout, self.act = check_dropout(dropout), find_activation(act)
        self.out_channels, width = out_channels, max(2 * channels, node_channels)
        self.likeness = Likeness(in_channels, 4 * width)
        self.lin_factors = GainLinear(channels, 2 * channels, 2) if is_local else None
        self.lin_ends = Linear(2 * channels + node_channels, 2 * width, bias=False)
        per_query = (2 * channels if is_local else channels) + node_channels + 1
        self.scorer = Scorer(per_query, width, out_channels, act=self.act)

    def forward(
        self, graph: GraphInput, pairs: Sequence[GraphTensor], nodes: Sequence[GraphTensor] = ()
    ) -> Tensor:
        if graph.edge_label_index is None:
            raise TypeError("the input has no edge_label_index, expected the pairs to score")

        # First, all that does not depend on the queries.
        rows = pool_rows(graph, pairs[-1], "mean" if graph.hops is None else "scaled").values
        wide = nodes[-1].values if nodes else rows[:, :0]  # [N, node_channels]
        sources, targets = self.lin_ends(torch.cat([rows, wide], dim=1)).chunk(2, dim=1)
        directions, state, factors = self.likeness(graph), row_norm(pairs[-1]), []
        if self.lin_factors is not None:
            both = widen(state.apply(self.lin_factors).apply(self.act)).values
            factors = [state.with_values(half.contiguous()) for half in both.chunk(2, dim=1)]
        # Few features, such as a constant or the degree, make all nodes look alike.
        trust = TRUST * graph.x.size(1) / (graph.x.size(1) + FEW)
        rate = self.dropout if self.training else 0.0

        def answer(queries: Tensor) -> Tensor:
            i, j = queries[0], queries[1]
            cosine = (directions.index_select(0, i) * directions.index_select(0, j)).sum(1, True)
            parts = [state.at(queries), wide.index_select(0, i) * wide.index_select(0, j), cosine]
            if factors:
                sums = product_at(factors[0], factors[1], queries)
                parts.append(layer_norm(sums, sums.shape[1:], eps=PRODUCT_EPS))
            ends = sources.index_select(0, i) + targets.index_select(0, j)
            out = self.scorer(torch.cat([part.to(ends.dtype) for part in parts], dim=1), ends, rate)
            return out + (trust * cosine).to(out.dtype)

        at_once = torch.sym_max(QUERIES, state.values.size(0) // PAIRS_PER_QUERY)
        return in_turns(answer, graph.edge_label_index, at_once, self, self.scorer)


class Likeness(Module):
    """Gives each node a unit vector: a linear map of its features and of those around it.

    An MLP on wide features learns a graph's links by heart. The cosine of two such directions
    carries over to new links, and is useful from the first step, as a random map keeps angles.
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.lin = Affine(in_channels, [channels], gains=[1])
        self.shares = Parameter(torch.empty(1 + STEPS))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        torch.nn.init.constant_(self.shares, 1 / (1 + STEPS))

    def forward(self, graph: GraphInput) -> Tensor:
        nodes, matrix = widen(graph.on_nodes(self.lin(graph.x))), graph.gcn_matrix()
        if not graph.x.size(1):
            # There is nothing to compare, but DDP needs a gradient for every weight.
            nodes = nodes[..., :1] * 0
        total = self.shares[0] * nodes.values
        for step in range(1, 1 + STEPS):
            nodes = einsum("ij,j->i", matrix, nodes).to(nodes.dtype)
            total = total + self.shares[step] * nodes.values
        return total * (total.square().sum(1, keepdim=True) + 1e-8).rsqrt()


class Scorer(Part):
    """The MLP on each query. What its first layer takes from the two nodes arrives as ``ends``."""

    _options = ("act",)

    def __init__(self, channels: int, width: int, out_channels: int, *, act: Activation) -> None:
        super().__init__()
        self.lin_pair, self.act = Linear(channels, width), act
        self.lin_hidden, self.lin_out = Linear(width, width), Linear(width, out_channels)

    def forward(self, rows: Tensor, ends: Tensor, rate: float) -> Tensor:
        hidden = dropout(self.act(self.lin_pair(rows) + ends), rate)
        return self.lin_out(self.act(self.lin_hidden(hidden)))
