"""The forms in which PyG's layers take ``x``, and their argument ``size``."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._algebra.options import NOT_BIPARTITE
from pyg_univgnn._batch.arguments import check_features
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.tracing import is_traced


def is_pair(x: Any) -> bool:
    """Return whether ``x`` is PyG's pair of the sources' features and the targets'."""
    return isinstance(x, tuple | list) and len(x) == 2 and any(isinstance(s, Tensor) for s in x)


def one_side(x: Any) -> Any:
    """Return ``x``, or the one tensor in the pair ``(source, target)`` that PyG also takes."""
    if not is_pair(x):
        return x
    if x[0] is not x[1]:
        raise TypeError(f"x holds two tensors, expected one: {NOT_BIPARTITE}")
    return x[0]


def check_nodes(x: Any, num_nodes: int | None, signals: bool, keeps_sparse: bool) -> Tensor:
    """Return ``x`` as a matrix, or as several if it may hold ``signals``. A sparse one is COO."""
    is_sparse_matrix = _is_sparse(x) and x.dim() == 2 and not x.dense_dim() and x.numel() > 0
    if not (is_sparse_matrix and keeps_sparse) or is_traced():
        return check_features("x", as_dense(x), num_nodes, "node", stacked=signals)
    check_features("x", torch.empty(x.shape, dtype=x.dtype, device="meta"), num_nodes, "node")
    return x.to_sparse_coo().coalesce()


def as_dense(x: Any) -> Any:
    """Return ``x``, or a dense copy of a sparse one, which must be within the size limit."""
    if not _is_sparse(x):
        return x
    what = f"a dense copy of x, of shape {list(x.shape)},"
    cost, advice = Cost(x.numel() * x.element_size()), "pass x through a Linear first"
    check_cost(cost, what, advice=advice, gauge=gauge_of(x.device))
    return x.to_dense()


def stored_channels(x: Tensor) -> int:
    """Return the width of a dense matrix that costs as much as this sparse one.

    An entry is a number and two indices, the size of five numbers. Rounding up to a power of two
    lets estimates be cached. The gradient of a sparse matrix is as large as the dense one.
    """
    width = 2 ** (5 * x.values().size(0) // x.size(0)).bit_length()
    return x.size(1) if x.requires_grad else width


def take_size(*arguments: Any) -> tuple[Any, ...]:
    """Return the arguments with None in place of a ``size``, and then that ``size`` or None.

    ``GINConv`` has it in third place, and ``GINEConv`` in fourth.
    """
    size = next(filter(_is_size, arguments), None)
    return *(None if _is_size(argument) else argument for argument in arguments), size


def nodes_of(size: tuple[int | None, int | None], x: Tensor | None) -> int | None:
    """Return the number of nodes on which ``size`` and ``x`` must agree, if either gives one."""
    counts = [n for n in size if n is not None] + ([] if x is None else [x.size(-2)])
    if any(n != counts[0] for n in counts):
        expected = "equally many" if x is None else f"x's {counts[-1]}"
        raise ValueError(
            f"size is {size}, expected {expected} nodes at both ends of the edges: {NOT_BIPARTITE}"
        )
    return counts[0] if counts else None


def _is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def _is_size(value: object) -> bool:
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return all(n is None or isinstance(n, Integral | torch.SymInt) for n in value)
