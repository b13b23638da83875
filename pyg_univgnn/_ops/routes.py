"""Pool a tensor to all its forms of a rank, or broadcast them back. Each is the other's gradient.

A *form* is a diagonal of the tensor, summed over some axes, and its *rank* counts the axes left.
The forms of a rank lie side by side, ``[rows of that rank, forms * channels]``, so one gather does
the work of many einsums.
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
    """Return the forms of ``to_rank`` from those of ``rank``, in at least single precision."""
    if rank == to_rank:
        return forms
    return _follow(widen(forms), packing.key, packing.num_rows(to_rank), *route, rank, to_rank)


def pool_all(route: Route, packing: Packing, forms: Tensor, rank: int, mean: bool) -> list[Tensor]:
    """Return the sums or means of every rank up to the route's, from the sums of ``rank``."""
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
    forms_in, forms_out = (num_forms(Route(order, top), rank) for rank in ranks)
    return forms.new_empty(rows, forms.size(1) // forms_in * forms_out)


def _gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> list[Tensor]:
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
