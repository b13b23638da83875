"""From a batch's sparse features to the first state on its pairs, or on its longer tuples."""

import operator
from functools import partial, reduce

import torch
from torch.nn import Module, ModuleList

from pyg_univgnn._algebra.equation import LETTERS, pairs_into_tuples
from pyg_univgnn.functional import einsum, hop_counts, walk_probabilities
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn._weights import GainLinear, reset_descendants
from pyg_univgnn.nn.parts.linears import FIRST_SIZE, Affine, HopEmbedding, WithPresence
from pyg_univgnn.tensor import GraphTensor


class PairEncoder(Module):
    """Writes a map of each edge to its pair, another to the reverse pair, and one of each node to
    the diagonal. Channels are mixed first, so no tensor on the pairs is as wide as the features.

    Shapes:
        - **input:** a :class:`GraphInput` with ``in_channels`` and ``edge_dim`` features
        - **output:** ``[n, n, channels]`` for each graph

    Attributes:
        nodes: The map of 1, then ``x``.
        edges: The two maps of ``edge_weight``, then ``edge_attr``.

    >>> PairEncoder(0, 0, 16)(GraphInput.from_pyg(None, torch.tensor([[0], [1]])))
    GraphTensor(order=2, graphs=1, nodes=2, channels=16)
    """

    reset_parameters = reset_descendants

    def __init__(self, in_channels: int, edge_dim: int | None, channels: int) -> None:
        super().__init__()
        self.nodes = WithPresence(in_channels, channels, variance=FIRST_SIZE**2)
        self.edges = WithPresence(edge_dim or 0, 2 * channels, variance=FIRST_SIZE**2 / 2)

    def forward(self, graph: GraphInput) -> GraphTensor:
        x, ones = graph.x, graph.edge_weight.new_ones(graph.x.size(0), 1)
        nodes = self.nodes(torch.cat([ones.to_sparse() if x.is_sparse else ones, x], dim=1))
        edges, reverse = self.edges(graph.edge_features).chunk(2, dim=1)
        # Under autocast the maps are in half precision, but the state keeps that of x.
        return graph.scatter(diagonal=nodes.to(x.dtype), edges=edges, reverse=reverse)


class PairFeatures(Module):
    """More for the first state: maps of ``pair_attr``, of random walks, and of a pair's two nodes.

    Args:
        in_channels: Channels of ``x``.
        channels: Channels of the output.
        pair_dim: Channels of ``pair_attr``, or 0.
        walk_length: The steps of :func:`walk_probabilities`, or 0.
        counts_hops: Whether to add the :func:`hop_counts` up to ``walk_length``.
        walk_gain: It multiplies the initial weights of the walks.

    Shapes:
        - **input:** a :class:`GraphInput`
        - **output:** ``[n, n, channels]`` for each graph

    Attributes:
        ends: The maps of 1 and ``x``, at the first node of a pair and at the second.
        given: The map of ``pair_attr``. ``walks`` and ``hops`` are those of the two encodings.

    >>> PairFeatures(0, 16, walk_length=4)(GraphInput.from_pyg(None, torch.tensor([[0], [1]])))
    GraphTensor(order=2, graphs=1, nodes=2, channels=16)
    """

    reset_parameters = reset_descendants

    def __init__(
        self,
        in_channels: int,
        channels: int,
        *,
        pair_dim: int = 0,
        walk_length: int = 0,
        counts_hops: bool = True,
        walk_gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.steps = walk_length
        self.ends = Affine(in_channels, [channels] * 2, gains=[2 * FIRST_SIZE] * 2)
        # The gains are high since probabilities are small, and pair_attr is mostly one-hot.
        linear = partial(GainLinear, out_channels=channels, bias=False)
        self.given = linear(pair_dim, gain=6 * FIRST_SIZE) if pair_dim else None
        self.walks = linear(walk_length, gain=3 * FIRST_SIZE * walk_gain) if walk_length else None
        self.hops = HopEmbedding(walk_length, channels) if walk_length and counts_hops else None

    def forward(self, graph: GraphInput) -> GraphTensor:
        first, second = map(graph.on_nodes, self.ends(graph.x).chunk(2, dim=1))
        pairs = einsum("i->ij", first) + einsum("j->ij", second)
        if self.given is not None:
            if graph.pair_attr is None:
                raise TypeError("the input has no pair_attr, but pair_dim says that it has")
            pairs = pairs + graph.pair_attr.apply(self.given)
        if self.walks is not None:
            # A walk between two local pairs' nodes can stray half of its steps away from them.
            strays = graph.hops is not None and self.steps > 2 * graph.hops
            wider = graph.with_hops((self.steps + 1) // 2) if strays else graph
            walks = walk_probabilities(wider.scatter(edges=graph.edge_weight[:, None]), self.steps)
            pairs = pairs + (graph.on_pairs(walks) if strays else walks).apply(self.walks)
        if self.hops is not None:
            adjacency = graph.scatter(edges=torch.ones_like(graph.edge_weight)[:, None])
            pairs = pairs + hop_counts(adjacency, self.steps).apply(self.hops)
        return pairs


class TupleEncoder(Module):
    """From pairs to a state of higher order: the sum of a linear map of each pair in a tuple.

    Shapes:
        - **input:** ``[n, n, channels]`` for each graph
        - **output:** ``[n, ..., n, channels]``, of that ``order``

    Attributes:
        lins: A map for each two places of a tuple.

    >>> TupleEncoder(4, order=3)(GraphTensor.from_list([torch.ones(2, 2, 4)]))
    GraphTensor(order=3, graphs=1, nodes=2, channels=4)
    """

    reset_parameters = reset_descendants

    def __init__(self, channels: int, order: int) -> None:
        super().__init__()
        self.equations = pairs_into_tuples(order)
        gain = (3 / len(self.equations)) ** 0.5  # With this gain, the sum keeps the variance.
        self.lins = ModuleList(
            GainLinear(channels, channels, gain, bias=False) for _ in self.equations
        )

    def forward(self, pairs: GraphTensor) -> GraphTensor:
        maps = zip(self.equations, self.lins, strict=True)
        return reduce(operator.add, (einsum(equation, pairs.apply(lin)) for equation, lin in maps))

    @staticmethod
    def to_pairs(tuples: GraphTensor) -> GraphTensor:
        """Return for each (i, j) the entry (i, j, ..., j), plus the mean of all that start so."""
        repeated = einsum(f"i{'j' * (tuples.order - 1)}->ij", tuples)
        return repeated + einsum(f"{LETTERS[: tuples.order]}->ij", tuples, aggr="mean")
