"""The forms in which PyG's layers take ``x``, and their argument ``size``."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._batch.arguments import check_features
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.tracing import is_traced


def one_side(x: Any) -> Any:
    """PyG's layers also take ``(source, target)`` features."""
    is_pair = isinstance(x, tuple | list) and len(x) == 2
    if not is_pair or not any(isinstance(each, Tensor) for each in x):
        return x
    if x[0] is not x[1]:
        raise TypeError("x holds two tensors, expected one: bipartite graphs are not supported")
    return x[0]


def check_nodes(x: Any, num_nodes: int | None, signals: bool, keeps_sparse: bool) -> Tensor:
    """``x`` as a matrix, or as several if it may hold ``signals``. A sparse result is COO."""
    is_matrix = _is_sparse(x) and x.dim() == 2 and not x.dense_dim() and x.numel()
    if not (is_matrix and keeps_sparse) or is_traced():
        return check_features("x", as_dense(x), num_nodes, "node", stacked=signals)
    stand_in = torch.empty(x.shape, dtype=x.dtype, device="meta")
    check_features("x", stand_in, num_nodes, "node")
    return x.to_sparse_coo().coalesce()


def as_dense(x: Any) -> Any:
    """``x``, or if it is sparse and within the size limit, a dense copy."""
    if not _is_sparse(x):
        return x
    what = f"a dense copy of x, of shape {list(x.shape)},"
    cost, advice = Cost(x.numel() * x.element_size()), "pass x through a Linear first"
    check_cost(cost, what, advice=advice, gauge=gauge_of(x.device))
    return x.to_dense()


def stored_channels(x: Tensor) -> int:
    """The width of a dense matrix that costs as much as this sparse one.

    An entry is a number and two indices. Rounding up to a power of two lets prices be cached.
    A gradient is as large as the dense matrix.
    """
    width = 2 ** (5 * x.values().size(0) // x.size(0)).bit_length()
    return x.size(1) if x.requires_grad else width


def take_size(*arguments: Any) -> tuple[Any, ...]:
    """The arguments with None for a ``size`` among them, and then that ``size``, or None.

    ``GINConv`` has it in third place, and ``GINEConv`` in fourth.
    """
    sizes = [each for each in arguments if _is_size(each)]
    return *(None if _is_size(each) else each for each in arguments), sizes[0] if sizes else None


def nodes_of(size: Any, x: Tensor | None) -> int | None:
    """The number of nodes on which ``size`` and ``x`` must agree, if either gives one."""
    counts = [n for n in size or () if n is not None] + ([] if x is None else [x.size(-2)])
    if any(n != counts[0] for n in counts):
        own = "equally many" if x is None else f"x's {counts[-1]}"
        raise ValueError(
            f"size is {size}, expected {own} nodes at both "
            f"ends of the edges: bipartite graphs are not supported"
        )
    return counts[0] if counts else None


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def _is_size(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2
    return is_pair and all(n is None or isinstance(n, Integral | torch.SymInt) for n in value)
