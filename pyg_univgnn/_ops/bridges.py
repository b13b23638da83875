"""A product of local tensors that runs over a list of pairs (i, j), near or far.

The sum of ``w_ij a_ik b_jk`` over the listed pairs and all k is linear in w, a and b. The operator
returns its derivative in w, or in a if it ``sends``. The derivative in b is that in a with the list
turned round. So the operator's own gradients are calls of itself.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import Mirror, known_mirror, with_mirror
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels import choose
from pyg_univgnn._ops.library import define


def overlaps(support: Support, index: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return ``sum_k a_ik b_jk``, for each column (i, j) of ``index``."""
    return _bridges(a, b, index, support.pairs, support.nodes, False)


def send_rows(support: Support, index: Tensor, weights: Tensor, b: Tensor) -> Tensor:
    """Return ``sum w_ij b_jk`` over the columns (i, j) of ``index``, for each local pair (i, k)."""
    return _bridges(weights, b, index, support.pairs, support.nodes, True)


def _run(x: Tensor, b: Tensor, index: Tensor, pairs: Tensor, nodes: Tensor, sends: bool) -> Tensor:
    support = Support(pairs, nodes)
    support.check_rows(b, 2)
    expected = index.size(1) if sends else len(b), b.size(1)
    if x.shape != expected:  # A compiled loop would read past it.
        raise ValueError(f"values has shape {list(x.shape)}, expected {list(expected)}")
    return choose("bridges", b).run(support, index, x.detach(), b.detach(), sends)


def _shape(
    x: Tensor, b: Tensor, index: Tensor, pairs: Tensor, nodes: Tensor, sends: bool
) -> Tensor:
    return b.new_empty(b.size(0) if sends else index.size(1), b.size(1))


def _gradient(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, b: Tensor, index: Tensor, *rest: Any
) -> tuple[Tensor | None, Tensor | None]:
    (grad,), (*tables, sends) = grads, rest
    weights, a = (x, grad) if sends else (grad, x)
    return (
        _bridges(grad, b, index, *tables, not sends) if needs[0] else None,
        _bridges(weights, a, _flipped(index), *tables, True) if needs[1] else None,
    )


def _flipped(index: Tensor) -> Tensor:
    """Return the list turned round, with its copy on the host, where the steps are counted."""
    mirror = None if is_traced() else known_mirror(index)
    flipped = index.flip(0)
    return flipped if mirror is None else with_mirror(flipped, Mirror(mirror.ids[::-1], {}))


_bridges = define(
    "bridges(Tensor x, Tensor b, Tensor index, Tensor pairs, Tensor nodes, bool sends) -> Tensor",
    _run,
    _shape,
    _gradient,
    keep=lambda out, *args: (args[:-1], args[-1:]),
)
