"""Wide node features beside a narrow state on pairs: what passes between the two."""

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.functional import layer_norm

from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._ops.scatter import on_diagonal, scatter
from pyg_univgnn.functional.fusion import fused
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.functional.rows import cat
from pyg_univgnn.tensor import GraphTensor

KNEE = 4
"""Of :func:`compress`. At first, most sums of a molecule are below it."""

ROW_SCALE = 4
"""Of :func:`sum_rows`: about the total weight of an atom's neighbours."""


class NodeUpdate(Module):
    """What the pairs add to a node: an MLP of its own features and of its row, with a bound.

    The bound is ``size_of`` the features. Without it, the MLP learns the few
    labels of a citation graph by heart before message passing has learned anything.
    """

    def __init__(self, row_channels: int, width: int, out_channels: int, act: Activation) -> None:
        super().__init__()
        self.lin_pairs, self.act = Linear(row_channels, width, bias=False), act
        self.lin_out = Linear(width, out_channels)

    @fused
    def forward(self, own: GraphTensor, rows: Tensor, size: Tensor) -> GraphTensor:
        rows, size = own._with(rows.to(own.dtype)), own._with(size)  # type: ignore[assignment]
        hidden = (own + rows.apply(self.lin_pairs)).apply(self.act)  # type: ignore[attr-defined]
        return (hidden.apply(self.lin_out).tanh() * size).to(own.dtype)


def size_of(x: Tensor) -> Tensor:
    """The root mean square of each node's features, with a floor that falls with their number."""
    if x.is_sparse:
        # Copies, since the compiler cannot take a view of a sparse tensor.
        rows, entries = x.indices()[0].clone(), x.values().unsqueeze(1).clone()
        squares = scatter(x.size(0), rows, widen(entries).square())
    else:
        squares = widen(x).square().sum(1, keepdim=True)
    share = 1 / (1 + x.size(1))
    return ((squares + share) * share).sqrt()


def on_graphs(inputs: SparseBatch, order: int, values: Tensor) -> GraphTensor:
    return GraphTensor(order, values, inputs.graphs, inputs.support)


def on_pairs_of(inputs: SparseBatch, pairs: GraphTensor) -> Tensor:
    """Its entries at the pairs that a module keeps."""
    return pairs.to_dense().values if inputs.support is None else pairs._at(inputs.support.index)


def gcn_matrix(inputs: SparseBatch) -> GraphTensor:
    """Entry (i, j) weighs what j sends to i, as in ``GCNConv``. Weights may be negative."""
    if inputs.is_weighted:
        return on_graphs(inputs, 2, _gcn_entries(inputs))
    return on_graphs(inputs, 2, _unweighted(inputs.edges, inputs.support, inputs.x.dtype))


@table
def _unweighted(edges: Edges, support: Support | None, dtype: torch.dtype) -> Tensor:
    ones = edges.index.new_ones(edges.index.size(1), dtype=dtype)
    x = ones.new_empty(edges.graphs.num_rows(1), 0)
    return _gcn_entries(SparseBatch(edges, x, ones, ones, torch.Size(), support))


def _gcn_entries(inputs: SparseBatch) -> Tensor:
    (sources, targets), weight = inputs.edges.index, widen(inputs.edge_weight)
    degrees = weight.new_zeros(inputs.x.size(0)).index_add(0, targets, weight)
    scales = (1 + degrees.abs()).rsqrt()
    diagonal, loops = on_diagonal(inputs, scales.square().unsqueeze(1))
    edges = weight * scales.index_select(0, sources) * scales.index_select(0, targets)
    rows = torch.cat([diagonal, inputs.reverse_rows()])
    return scatter(inputs.num_rows(), rows, torch.cat([loops, edges.unsqueeze(1)]))


def pass_messages(inputs: SparseBatch, matrix: GraphTensor, nodes: Tensor) -> Tensor:
    return einsum("ij,j->i", matrix, on_graphs(inputs, 1, nodes)).values.to(nodes.dtype)


def spread(inputs: SparseBatch, nodes: Tensor, end: str = "j") -> Tensor:
    """To each pair (i, j), the channels of one of its nodes."""
    return einsum(f"{end}->ij", on_graphs(inputs, 1, nodes)).values


def add_into(total: Tensor, *terms: Tensor) -> Tensor:
    """Their sum, in the memory of a ``total`` that nothing else reads, and in its precision."""
    for term in terms:  # vmap may batch only a term.
        total = (total + term).to(total.dtype) if is_traced() else total.add_(term)
    return total


def read_rows(pairs: GraphTensor) -> GraphTensor:
    """Each node's diagonal entry and its row's mean. A local row's sum is scaled without n."""
    if pairs._local_pairs is None:
        return cat([einsum("ii->i", pairs), einsum("ij->i", pairs, aggr="mean")])
    wide, lengths = pairs.apply(widen), pairs._local_pairs.lengths.unsqueeze(1)
    sums = einsum("ij->i", wide).apply(lambda rows: rows / lengths.to(rows.dtype).sqrt())
    return cat([einsum("ii->i", wide), sums]).apply(normalise).to(pairs.values.dtype)


def sum_rows(pairs: GraphTensor, weight: Tensor | None) -> GraphTensor:
    """Each node's diagonal entry and its row's sum, in which a pair of no weight has no part."""
    terms = (
        pairs.apply(widen) if weight is None else pairs.with_values(pairs.values * widen(weight))
    )
    return cat(
        [einsum("ii->i", pairs), (einsum("ij->i", terms) / ROW_SCALE).to(pairs.values.dtype)]
    )


def normalise(rows: Tensor) -> Tensor:
    return layer_norm(rows, rows.shape[1:])


def compress(sums: Tensor) -> Tensor:
    """A layer norm that is nearly linear on small rows, so that they can still be counted with."""
    return layer_norm(sums, sums.shape[1:], eps=KNEE**2)
