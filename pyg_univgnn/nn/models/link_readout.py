"""How ``KroneckerGNN`` answers for any two nodes."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.reading import tuples_in
from pyg_univgnn._batch.signals import repeat_ids
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional.products import product_at
from pyg_univgnn.nn._recompute import Snapshot
from pyg_univgnn.nn._weights import GainLinear
from pyg_univgnn.nn.first_layers import Affine
from pyg_univgnn.nn.node_path import compress, gcn_matrix, normalise, pass_messages, read_rows
from pyg_univgnn.tensor import GraphTensor

QUERIES, PAIRS_PER_QUERY = 2**14, 64
"""Answered at one time. Each turn also passes over the pairs, so a large graph takes more."""

STEPS = 3
"""Of message passing, before features are compared."""

TRUST, FEW = 8, 16
"""What a cosine of 1 adds to a score if features are many, and how many give half of that."""


class Likeness(Module):
    """A direction for each node: a linear map of its features and of those around it.

    An MLP on wide features learns a graph's links by heart. The cosine of two such directions
    carries over to new links, and is useful from the first step, as a random map keeps angles.
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.lin, self.shares = (
            Affine(in_channels, [channels], [1]),
            Parameter(torch.empty(1 + STEPS)),
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        torch.nn.init.constant_(self.shares, 1 / (1 + STEPS))

    def forward(self, inputs: SparseBatch) -> Tensor:
        nodes, matrix = widen(self.lin(inputs.x)), gcn_matrix(inputs)
        if not inputs.x.size(1):  # Nothing to compare, but DDP needs a gradient for every weight.
            nodes = nodes[:, :1] * 0
        total = self.shares[0] * nodes
        for step in range(1, 1 + STEPS):
            nodes = pass_messages(inputs, matrix, nodes)
            total = total + self.shares[step] * nodes
        return total * (total.square().sum(1, keepdim=True) + 1e-8).rsqrt()


class Scorer(Module):
    """The MLP. Its first layer's part on the two ends is computed once for each node."""

    def __init__(self, channels: int, width: int, out_channels: int, act: Activation) -> None:
        super().__init__()
        self.lin_pair, self.act = Linear(channels, width), act
        self.lin_hidden, self.lin_out = Linear(width, width), Linear(width, out_channels)

    def forward(self, rows: Tensor, ends: Tensor, rate: float) -> Tensor:
        hidden = dropout(self.act(self.lin_pair(rows) + ends), rate)
        return self.lin_out(self.act(self.lin_hidden(hidden)))


class LinkReadout(Module):
    """Reads a pair's own state, a product of the states around its ends, and those ends."""

    def __init__(
        self, channels: tuple[int, int, int, int], is_local: bool, dropout: float, act: Activation
    ) -> None:
        """``channels``: of the input, the pairs, the wide path and the output."""
        super().__init__()
        (features, narrow, wide, out_channels), self.dropout, self.act = channels, dropout, act
        width = max(2 * narrow, wide)
        self.likeness = Likeness(features, 4 * width)
        self.lin_factors = GainLinear(narrow, 2 * narrow, 2) if is_local else None
        self.lin_ends = Linear(2 * narrow + wide, 2 * width, bias=False)
        self.scorer = Scorer(narrow * (1 + is_local) + wide + 1, width, out_channels, act)

    def forward(
        self, inputs: SparseBatch, pairs: GraphTensor, wide: Tensor, queries: Tensor
    ) -> Tensor:
        nodes = torch.cat([read_rows(pairs).values, wide], dim=1)
        sources, targets = self.lin_ends(nodes).chunk(2, dim=1)
        directions, pairs, factors = self.likeness(inputs), pairs.apply(normalise), []
        if self.lin_factors is not None:
            both = widen(self.act(self.lin_factors(pairs.values)))
            factors = [pairs.with_values(half.contiguous()) for half in both.chunk(2, dim=1)]
        # Few features, such as a constant or the degree, make all nodes look alike.
        trust = TRUST * inputs.x.size(1) / (inputs.x.size(1) + FEW)
        rate = self.dropout if self.training else 0.0

        def answer(index: Tensor) -> Tensor:
            i, j = index[0], index[1]
            cosine = (directions.index_select(0, i) * directions.index_select(0, j)).sum(1, True)
            rows = [pairs.at(index), wide.index_select(0, i) * wide.index_select(0, j), cosine]
            if factors:
                rows.append(compress(product_at(factors[0], factors[1], index)))
            ends = sources.index_select(0, i) + targets.index_select(0, j)
            out = self.scorer(torch.cat([each.to(ends.dtype) for each in rows], dim=1), ends, rate)
            return out + (trust * cosine).to(out.dtype)

        at_once = None if is_traced() else max(QUERIES, len(pairs.values) // PAIRS_PER_QUERY)
        if at_once is None or queries.size(1) <= at_once:
            return answer(queries)
        snapshot, turn = Snapshot(self), partial(checkpoint, use_reentrant=False)
        parts, weights = queries.split(at_once, dim=1), list(self.scorer.parameters())
        return torch.cat([turn(snapshot.repeatable(answer, weights), part) for part in parts])


def queries_in(inputs: SparseBatch, queries: Tensor) -> Tensor:
    """Checked against the graphs, with a copy for each signal."""
    if inputs.signals:
        count = inputs.signals.numel()
        queries = repeat_ids(queries, count, inputs.x.size(0) // count)
    return tuples_in(inputs.graphs, "edge_label_index", queries)
