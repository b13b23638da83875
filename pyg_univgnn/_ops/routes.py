"""Pool a tensor to all its forms of a rank, or broadcast them back: each is the other's gradient.

It is many einsums at once, in one gather for each rank.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._kernels.reference import routes
from pyg_univgnn._ops.library import define


def follow(route: Route, packing: Packing, forms: Tensor, rank: int, to_rank: int) -> Tensor:
    """From the forms of ``rank`` to those of ``to_rank``, in at least single precision."""
    if rank == to_rank:
        return forms
    return _follow(widen(forms), packing.key, packing.num_rows(to_rank), *route, rank, to_rank)


def pool_all(route: Route, packing: Packing, forms: Tensor, rank: int, mean: bool) -> list[Tensor]:
    """From the sums of ``rank``, the sums or means of each rank that is wanted, lowest first."""
    top = min(rank, route.max_rank)
    levels = [follow(route, packing, forms, rank, top)]
    for upper in range(top, 0, -1):
        levels.insert(0, follow(route, packing, levels[0], upper, upper - 1))
    if not mean:
        return levels
    return [routes.average(route, packing, sums, rank) for rank, sums in enumerate(levels)]


def num_forms(route: Route, rank: int) -> int:
    return len(routes.summed_axes(route.order, route.max_rank, rank))


def _run(forms: Tensor, sizes: Tensor, rows: int, order: int, max_rank: int, *ranks: int) -> Tensor:
    return routes.follow(Route(order, max_rank), Layout.of(sizes, forms.device), forms, *ranks)


def _shape(forms: Tensor, sizes: Tensor, rows: int, order: int, top: int, *ranks: int) -> Tensor:
    given, returned = (num_forms(Route(order, top), rank) for rank in ranks)
    return forms.new_empty(rows, forms.size(1) // given * returned)


def _gradient(needs: Any, grads: Sequence[Tensor], *kept: Any) -> list[Tensor]:
    *leading, rank, to_rank = kept
    return [_follow(grads[0], *leading, to_rank, rank)]


_follow = define(
    "follow_route(Tensor forms, Tensor sizes, SymInt rows, int order, int max_rank, int rank, "
    "int to_rank) -> Tensor",
    _run,
    _shape,
    _gradient,
    keep=lambda out, forms, sizes, rows, *options: ([sizes], [forms.size(0), *options]),
)
