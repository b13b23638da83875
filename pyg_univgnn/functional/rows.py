"""The operations on ``GraphTensor`` that are not products: joining, norms, maxima, diagonals."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.arguments import check_features
from pyg_univgnn._batch.tracing import is_traced, traceable
from pyg_univgnn._kernels import pointwise
from pyg_univgnn._ops import deferrable
from pyg_univgnn._ops.deferral import read
from pyg_univgnn._ops.maxima import split_maxima
from pyg_univgnn._ops.norm import standardise
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.tensor import GraphTensor, check_operands, joined


def cat(tensors: Sequence[GraphTensor]) -> GraphTensor:
    """Join the channels of tensors of one order on the same graphs.

    Shapes:
        - **input:** ``[n, ..., n, C1]``, ``[n, ..., n, C2]``, ... for each graph
        - **output:** ``[n, ..., n, C1 + C2 + ...]``

    >>> a = GraphTensor.from_list([torch.randn(3, 3, 4)])
    >>> cat([a, a @ a])
    GraphTensor(order=2, graphs=1, nodes=3, channels=8)
    """
    return joined(tensors)


def widen(x: GraphTensor) -> GraphTensor:
    """``x`` in at least float32. Half precision overflows, and drops small terms, in a long sum.

    Shapes:
        - **input:** ``[n, ..., n, C]`` for each graph
        - **output:** the same

    >>> widen(GraphTensor.from_set(torch.ones(3, 4).half())).dtype
    torch.float32
    """
    _check_type(x)
    return x if x.dtype.itemsize >= 4 else x.to(torch.float32)


def row_norm(x: GraphTensor, eps: float = 1e-5) -> GraphTensor:
    """``(x - mean) / sqrt(variance + eps)``, over the channels of each entry.

    It is a layer norm with no weights, and keeps the dtype of ``x``.

    Shapes:
        - **input:** ``[n, ..., n, C]`` for each graph
        - **output:** the same

    >>> row_norm(GraphTensor.from_set(torch.tensor([[1.0, 5.0]]))).values
    tensor([[-1.0000,  1.0000]])
    """
    _check_type(x)
    _check_eps(eps)
    return x._with(deferrable.defer_norm(x._rows, eps) or pointwise.row_norm(x.values, eps))


@traceable
def graph_norm(x: GraphTensor, eps: float = 1e-5, *, summed: int = 0) -> GraphTensor:
    """``(x - mean) / sqrt(variance + eps)``, over the entries of each graph in each channel.

    ``x`` is first divided by ``sqrt(n ** summed)``, as suits an einsum that summed so many letters.
    Of local pairs, only the stored entries count, and n is the mean number of them in a row.

    Shapes:
        - **input:** ``[n, ..., n, C]`` for each graph
        - **output:** the same

    >>> graph_norm(GraphTensor.from_set(torch.tensor([1.0, 5.0]))).values.flatten()
    tensor([-1.0000,  1.0000])
    """
    _check_order(x, "graph_norm")
    _check_eps(eps)
    summed = check_count("summed", summed)
    if x._local_pairs is not None:
        return _local_norm(widen(x), eps, summed).to(x.dtype)
    graphs = x._whole_graphs()
    if x.order == 2 and (deferred := deferrable.defer_norm(x._rows, eps, graphs, summed)):
        return x._with(deferred)
    # Dividing x by sqrt(n ** summed) would take a pass over it, so eps is scaled instead.
    scores = standardise(graphs, x.order, widen(x)._packed(), eps, summed).to(x.dtype)
    return x.with_values(graphs.unpack(scores, x.order))


@traceable
def update_diagonal(
    x: GraphTensor,
    function: Callable[[Tensor], Tensor],
    *more: Callable[[Tensor], Tensor],
    inplace: bool = False,
) -> GraphTensor:
    """Add ``function`` of each diagonal entry's channels to that entry.

    At order 2 it is ``x + einsum("i->ii", einsum("ii->i", x).apply(function))``, in fewer passes.
    The rows that ``function`` gets are in a private order. Any ``more`` functions follow it in
    turn, as in a ``Sequential``. With ``inplace``, ``x`` may be overwritten.

    Shapes:
        - **input:** ``[n, ..., n, C]`` for each graph; ``function`` maps ``[N, C]`` to ``[N, C]``
        - **output:** the same as ``x``

    >>> x = GraphTensor.from_list([torch.ones(2, 2, 1)])
    >>> update_diagonal(x, lambda nodes: 4 * nodes).to_list()[0].squeeze(-1)
    tensor([[5., 1.],
            [1., 5.]])
    """
    _check_order(x, "update_diagonal")
    graphs, support, values = x._graphs, x._local_pairs, x._packed()
    diagonal = graphs.select(1, (0,) * x.order) if support is None else support.diagonal
    rows = deferrable.apply(function, values.index_select(0, diagonal))
    for step in more:
        rows = deferrable.apply(step, rows)
    update = check_features("the update", read(rows), diagonal.size(0), "node").to(values.dtype)
    if update.size(1) != 1 and update.size(1) != values.size(1):
        raise ValueError(
            f"the update has {update.size(1)} channels, expected {values.size(1)} or 1"
        )
    add = values.index_add_ if inplace and not is_traced() else values.index_add
    values = add(0, diagonal, update.expand(-1, values.size(1)))
    return x.with_values(graphs.unpack(values, x.order))


@traceable
def max_readout(x: GraphTensor, out_order: int) -> GraphTensor:
    """Of an order-2 tensor: the maxima on the diagonal, and in further channels those off it.

    They are over each graph if ``out_order`` is 0, and over each node's row if it is 1. The maximum
    of nothing is zero.

    Shapes:
        - **input:** ``[n, n, C]`` for each graph
        - **output:** ``values`` is ``[B, 2 * C]`` or ``[N, 2 * C]``

    >>> max_readout(GraphTensor.from_list([torch.arange(4.0).view(2, 2, 1)]), 0).values
    tensor([[3., 2.]])
    """
    check_operands([x])
    out_order = check_count("out_order", out_order)
    if x.order != 2 or out_order not in (0, 1):
        raise ValueError(
            f"x has order {x.order} and out_order is {out_order}, expected 2, and 0 or 1"
        )
    x._check_dense("max_readout")
    maxima = split_maxima(x._graphs, x.values, out_order).to(x.values.dtype)
    return GraphTensor._from_packed(out_order, maxima, x._graphs)


def _local_norm(x: GraphTensor, eps: float, summed: int) -> GraphTensor:
    """``graph_norm`` over the stored pairs of a local tensor."""
    ones = x.with_values(x.values.new_ones(x.values.size(0), 1))
    pairs, nodes = einsum("ij->", ones).clamp(min=1), einsum("ii->", ones).clamp(min=1)  # [B, 1]
    centred = x - einsum("->ij", einsum("ij->", x) / pairs)
    variance = einsum("ij,ij->", centred, centred) / pairs  # [B, C]
    return einsum("ij,->ij", centred, (variance + eps * (pairs / nodes) ** summed).rsqrt())


def _check_type(x: GraphTensor) -> None:
    if not isinstance(x, GraphTensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a GraphTensor")


def _check_eps(eps: float) -> None:
    if isinstance(eps, Tensor) or not eps >= 0:
        raise ValueError(f"eps is {eps!r}, expected a number of at least 0")


def _check_order(x: GraphTensor, name: str) -> None:
    check_operands([x])
    if x.order == 0:
        raise ValueError(f"x has order 0, but {name} needs a tensor with nodes")
