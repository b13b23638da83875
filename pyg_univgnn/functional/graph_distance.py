"""The edit distance between two graphs, which is equation (2) of Keriven and Peyré."""

from math import fsum, inf, isfinite, perm
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._algebra.options import check_number
from pyg_univgnn._batch.arguments import check_real
from pyg_univgnn.functional._edit_search import Entries, closest_relabelling


def edit_distance(a: Tensor, b: Tensor, node_cost: float = 1.0) -> float:
    r"""The exact edit distance of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_, equation (2).

    .. math::
        d(A, B) = c \, |n_A - n_B| + \min_\sigma \| A - \sigma \star B \|_1

    The smaller tensor is padded with zeros, and :math:`\sigma` runs over the relabellings. Every
    entry counts, so an undirected edge counts twice.

    The search runs on the CPU in float64, and has no gradient. It is exponential, and counted as if
    it were exhaustive. The default ``work`` of :func:`set_limits` admits sets of any size, and two
    tensors of orders 2, 3, 4 or 5 of up to 12, 10, 9 or 8 nodes. If one is smaller, the other may
    be larger: 7 and 15 nodes at order 2, or 5 and 20.

    Args:
        a: A dense ``[n, ..., n]`` tensor with no axis of channels.
        b: Another, of the same order and any size.
        node_cost: c, the price of adding a node. At 0, isolated nodes make no difference.

    >>> triangle, edge = 1 - torch.eye(3), 1 - torch.eye(2)
    >>> edit_distance(triangle, edge)  # One node, and two edges in both directions.
    5.0
    """
    node_cost = check_number("node_cost", node_cost)
    if not 0 <= node_cost < inf:
        raise ValueError(f"node_cost is {node_cost}, expected a finite number of at least 0")
    a, b = _check_cube("a", a), _check_cube("b", b)
    if a.dim() != b.dim():
        raise ValueError(f"a has order {a.dim()} and b has order {b.dim()}, expected the same")
    (m, n), order = sorted((len(a), len(b))), a.dim()
    if order > 1:
        _check_size(m, n, order)
    small, large = sorted((_entries("a", a), _entries("b", b)), key=len)
    small = np.pad(small, (0, n - m))
    if order == 1:
        differences = np.sort(small) - np.sort(large)
    else:
        differences = small - large[np.ix_(*[closest_relabelling(small, large, m)] * order)]
    return node_cost * (n - m) + fsum(np.abs(differences).ravel())


def _check_cube(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) and hasattr(value, "edge_index"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, expected a dense tensor; pass "
            f"GraphTensor.from_pyg(...).to_list()[0][..., 0] for its weighted adjacency matrix"
        )
    tensor = check_real(name, value)
    if len(set(tensor.shape)) != 1:
        hint = f"; pass {name}.squeeze()" if 1 in tensor.shape else ""
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, expected [n, ..., n]: a dense tensor, such as "
            f"an adjacency matrix, with no axis of graphs or channels{hint}"
        )
    return tensor


def _check_size(m: int, n: int, order: int) -> None:
    """Refuse a search that would pass the size limit if its bounds pruned nothing."""
    # Past a few hundred nodes the exact count would itself take long, and print no better.
    matchings = perm(n, min(m, 200))
    # A bound takes each axis as settled and as free, hence the factor of two for each axis.
    check_cost(
        Cost(memory=32 * (m + 4) * n**order, work=matchings * (2 * n) ** order // 2),
        f"the edit distance between tensors of order {order} on {m} and {n} nodes",
        advice="compare smaller graphs",
    )


def _entries(name: str, tensor: Tensor) -> Entries:
    entries = tensor.detach().to("cpu", torch.float64)
    # The search adds several sums of this size, and their total must be finite too.
    if not isfinite(8 * entries.abs().sum().item()):
        raise ValueError(f"{name} has entries that are NaN, infinite or too large to add up")
    return entries.numpy()
