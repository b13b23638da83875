"""Broadcast, activate and pool the hidden tensor between a lift and a projection.

The tensor is given by its *pieces*, the forms of the lift's output that add up to it. Where it is
larger than the pieces and the pooled result, it is *streamed*: a kernel computes it tile by tile,
and again for the gradient. Only a second derivative stores it.
"""

from collections.abc import Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.partitions import partitions
from pyg_univgnn._algebra.plan import HiddenPlan, plan_hidden
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels import choose
from pyg_univgnn._kernels.pointwise import Activation, from_key, key_of
from pyg_univgnn._kernels.reference.hidden import maxima, maxima_gradient
from pyg_univgnn._kernels.reference.routes import average
from pyg_univgnn._kernels.reference.tuning import for_cpu
from pyg_univgnn._ops.admission import Request, planned
from pyg_univgnn._ops.maxima import EXTREMES, pool_extremes, zero_empty_graphs
from pyg_univgnn._ops.mix import Term, map_footprint, mix
from pyg_univgnn._ops.routes import follow, num_forms, pool_all
from pyg_univgnn._ops.twins import define_streamed

Orders = tuple[int, int, int]
"""The orders of the lift's input, of the hidden tensor, and of the projection's output."""


def pool_terms(
    orders: Orders, packing: Packing, act: Activation, terms: Sequence[Term], aggr: str
) -> list[Tensor]:
    """Return what :func:`pool_hidden` does, from a lift's terms in place of the pieces."""
    plan = plan_hidden(*orders)
    route, rank = plan.broadcast, plan.in_rank
    if rank != 2 or not plan.streamed or aggr in EXTREMES:
        return pool_hidden(orders, packing, act, mix(route, packing, terms, rank), aggr)
    # The kernel adds the lower ranks to the pairs as it reads them, which saves a pass.
    lower, pieces = mix(route, packing, terms[:2], 1), mix(route, packing, terms[2:], 2)
    return _pool_sums(orders, packing, act, lower, pieces, aggr == "mean")


def pool_hidden(
    orders: Orders, packing: Packing, act: Activation, pieces: Tensor, aggr: str
) -> list[Tensor]:
    """Return the activated hidden tensor's forms of each rank that a projection reads."""
    plan = plan_hidden(*orders)
    if not plan.streamed:
        whole = _whole(plan, packing, act, pieces)
        if aggr in EXTREMES:
            return pool_extremes(plan.pool, packing, whole, aggr)
        return pool_all(plan.pool, packing, whole, plan.order, aggr == "mean")
    if aggr not in EXTREMES:
        return _pool_sums(orders, packing, act, pieces.new_empty(0, 0), pieces, aggr == "mean")
    rows = [packing.num_rows(rank) for rank in range(plan.pool.max_rank + 1)]
    stacked = _maxima(pieces, packing.key, rows, list(orders), key_of(act), aggr == "min")
    return zero_empty_graphs(packing, _unstack(plan, -stacked if aggr == "min" else stacked, rows))


def hidden_footprint(orders: Orders, channels: Orders, device: torch.device) -> Footprint:
    """Return the footprint of a lift, its hidden tensor and the projection, with these channels."""
    return _footprint(orders, *channels, for_cpu(device.type))


@planned
def _footprint(
    orders: Orders, in_channels: int, width: int, out_channels: int, on_cpu: bool
) -> Footprint:
    (in_order, order, out_order), plan = orders, plan_hidden(*orders)
    lift = map_footprint((in_order, order), (in_channels, width), (in_order, plan.in_rank))
    project = map_footprint((order, out_order), (width, out_channels), (plan.out_rank, out_order))
    if not plan.streamed:  # The activation makes a copy.
        return lift + project + Footprint(order, held=width, saved=width)
    # A CPU's loop pads the pieces to 16 channels. A device copies them, and has larger tiles.
    held, saved = (max(2 * width / 3, -width % 16), width) if on_cpu else (1.5 * width, 3 * width)
    forms = num_forms(plan.broadcast, plan.in_rank)
    total = lift + project + Footprint(plan.in_rank, held=forms * held, saved=forms * saved)
    # From order 5 on, the time goes to a tile's Bell(k) diagonals and not to its entries.
    return total + Footprint(order, work=width * ceil(len(partitions(order)) / len(partitions(4))))


def _check_stored(pieces: Tensor, sizes: Tensor, rows: Any, orders: Orders, *_: Any) -> None:
    """Refuse a second derivative whose stored hidden tensor is past the size limit."""
    plan, census = plan_hidden(*orders), Layout.of(sizes, pieces.device).census
    width = _channels(plan, pieces)
    request = Request(Footprint(plan.order, held=5 * width + 16, work=width), pieces.itemsize)
    what = f"create_graph=True stores a hidden tensor of order {plan.order}, which"
    request.check(what, census, pieces.device)


def _channels(plan: HiddenPlan, pieces: Tensor) -> int:
    return pieces.size(1) // num_forms(plan.broadcast, plan.in_rank)


def _whole(plan: HiddenPlan, packing: Packing, act: Activation, pieces: Tensor) -> Tensor:
    """Return the activated hidden tensor itself, ``[tuples, channels]``."""
    return act(follow(plan.broadcast, packing, pieces, plan.in_rank, plan.order))


def _pool_sums(
    orders: Orders, packing: Packing, act: Activation, lower: Tensor, pieces: Tensor, mean: bool
) -> list[Tensor]:
    plan = plan_hidden(*orders)
    rank = max(plan.out_rank - 1, 1)
    rows = [packing.num_rows(rank), packing.num_rows(plan.out_rank)]
    sums, top = _sums(lower, pieces, packing.key, rows, list(orders), key_of(act), mean)
    return pool_all(plan.pool, packing, sums, rank, mean) + [top] * (plan.out_rank > 1)


def _run_sums(lower: Tensor, pieces: Tensor, *options: Any, grads: Sequence[Tensor] = ()) -> Any:
    """Return the pooled forms of two ranks, or the gradients of the inputs if ``grads`` are given.

    ``lower`` holds further pieces of the rank below, or has no channels. The results are the sums
    of the rank below ``out_rank``, and the sums or means of ``out_rank``. If that is 1, they are
    its sums and an empty matrix.
    """
    sizes, _, orders, act, mean = options
    plan, layout = plan_hidden(*orders), Layout.of(sizes, pieces.device)
    kernel = choose("hidden", pieces, plan, act)
    run = kernel.gradient if grads else kernel.run
    return run(plan, layout, act, mean, lower, pieces, *grads)


def _sums_shape(
    lower: Tensor, pieces: Tensor, sizes: Tensor, rows: Sequence[int], orders: Orders, *_: Any
) -> tuple[Tensor, Tensor]:
    plan = plan_hidden(*orders)
    ranks = max(plan.out_rank - 1, 1), plan.out_rank
    below, top = (num_forms(plan.pool, rank) * _channels(plan, pieces) for rank in ranks)
    top_shape = (rows[1], top) if plan.out_rank > 1 else (0, 0)
    return pieces.new_empty(rows[0], below), pieces.new_empty(top_shape)


def _stored_sums(lower: Tensor, pieces: Tensor, *options: Any) -> list[Tensor]:
    sizes, _, orders, act, mean = options
    plan, packing = plan_hidden(*orders), Packing(sizes, pieces.device)
    if lower.size(1):
        pieces = pieces + follow(plan.broadcast, packing, lower, plan.in_rank - 1, plan.in_rank)
    route, rank = plan.pool, plan.out_rank
    sums = follow(route, packing, _whole(plan, packing, from_key(act), pieces), plan.order, rank)
    if rank == 1:
        return [sums, sums[:0, :0]]
    below = follow(route, packing, sums, rank, rank - 1)
    return [below, average(route, packing, sums, rank) if mean else sums]


_sums = define_streamed(
    "hidden_sums(Tensor lower, Tensor pieces, Tensor sizes, SymInt[] rows, int[] orders, str act, "
    "bool mean) -> (Tensor, Tensor)",
    _run_sums,
    _sums_shape,
    lambda below, top, *args: _run_sums(*args[:-1], grads=(below, top)),
    _stored_sums,
    num_inputs=2,
    check_twin=lambda lower, *others: _check_stored(*others),
)


def _unstack(plan: HiddenPlan, stacked: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """Return the forms of each rank from one matrix that has a row for each entry of each form."""
    shapes = [(count, num_forms(plan.pool, rank)) for rank, count in enumerate(rows)]
    parts = stacked.split([count * forms for count, forms in shapes])
    pairs = zip(parts, shapes, strict=True)
    return [part.reshape(count, forms * stacked.size(1)) for part, (count, forms) in pairs]


def _stack(levels: Sequence[Tensor], channels: int) -> Tensor:
    return torch.cat([level.reshape(-1, channels) for level in levels])


def _signed(act: str, negated: bool) -> Activation:
    """Return the activation, negated if a minimum is being found as a maximum."""
    return (lambda z: -from_key(act)(z)) if negated else from_key(act)


def _run_maxima(pieces: Tensor, *options: Any, out_and_grad: Sequence[Tensor] = ()) -> Tensor:
    sizes, rows, orders, *act = options
    plan = plan_hidden(*orders)
    case = plan, Layout.of(sizes, pieces.device), _signed(*act), pieces
    if out_and_grad:
        return maxima_gradient(*case, *(_unstack(plan, x.contiguous(), rows) for x in out_and_grad))
    return _stack(maxima(*case), _channels(plan, pieces))


def _maxima_shape(
    pieces: Tensor, sizes: Tensor, rows: Sequence[int], orders: Orders, *_: Any
) -> Tensor:
    plan = plan_hidden(*orders)
    total = sum(count * num_forms(plan.pool, rank) for rank, count in enumerate(rows))
    return pieces.new_empty(total, _channels(plan, pieces))


def _stored_maxima(pieces: Tensor, *options: Any) -> list[Tensor]:
    sizes, _, orders, *act = options
    plan, packing = plan_hidden(*orders), Packing(sizes, pieces.device)
    levels = pool_extremes(plan.pool, packing, _whole(plan, packing, _signed(*act), pieces), "max")
    return [_stack(levels, _channels(plan, pieces))]


_maxima = define_streamed(
    "hidden_maxima(Tensor pieces, Tensor sizes, SymInt[] rows, int[] orders, str act, "
    "bool negated) -> Tensor",
    _run_maxima,
    _maxima_shape,
    lambda grad, out, *args: _run_maxima(*args[:-1], out_and_grad=(out, grad)),
    _stored_maxima,
    num_inputs=1,
    check_twin=_check_stored,
    reads_output=True,
)
