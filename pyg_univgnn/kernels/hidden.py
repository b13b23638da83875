"""Broadcast, activate and pool a hidden tensor, streaming it where it would be the largest."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any, Protocol

import torch
from torch import Tensor

from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.partitions import partitions
from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.compiled.launch import CompiledSums, is_compiled, price_scratch
from pyg_univgnn.kernels.extremes import EXTREMES, pool_extremes, zero_empty_graphs
from pyg_univgnn.kernels.mix import Term, mix
from pyg_univgnn.kernels.routes import broadcast, pool, pool_all
from pyg_univgnn.kernels.tiled import TiledMaxima, TiledSums
from pyg_univgnn.kernels.tiles import largest_tile
from pyg_univgnn.packed.layout import Layout


class Executor(Protocol):
    """Pools a hidden tensor from its pieces, and differentiates that once, without storing it."""

    needs_outputs: bool

    def forward(self, pieces: Sequence[Tensor], /) -> list[Tensor]: ...

    def backward(
        self, pieces: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor], /
    ) -> list[Tensor]: ...


def pool_terms(
    plan: HiddenPlan, layout: Layout, act: Activation, terms: Sequence[Term], aggr: str
) -> list[Tensor]:
    """:func:`pool_hidden` from a lift's terms, for callers with no other use for the pieces."""
    if plan.in_rank == 1 or not is_compiled(plan, act, aggr, terms[0].weight):
        pieces = mix(plan.broadcast, layout, terms, plan.in_rank)
        return pool_hidden(plan, layout, act, pieces, aggr)
    # The compiled loop adds the two ranks as it reads them.
    nodes = mix(plan.broadcast, layout, [term for term in terms if term.stage.rank < 2], 1)
    pairs = mix(plan.broadcast, layout, [term for term in terms if term.stage.rank == 2], 2)
    return _pool_compiled(plan, layout, act, [nodes, pairs], aggr == "mean")


def pool_hidden(
    plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor, aggr: str
) -> list[Tensor]:
    """From the pieces, through ``act``, to the forms of each rank that a projection reads."""
    if aggr == "min":
        return [-forms for forms in pool_hidden(plan, layout, lambda z: -act(z), pieces, "max")]
    route, mean, channels = plan.pool, aggr == "mean", _channels(plan, pieces)
    if is_compiled(plan, act, aggr, pieces):
        return _pool_compiled(plan, layout, act, [pieces], mean)
    whole = partial(_whole, plan, layout, act)

    def stored(pieces: Tensor) -> list[Tensor]:
        if aggr == "max":
            return pool_extremes(route, layout, whole(pieces), aggr)
        return pool_all(route, layout, whole(pieces), plan.order, mean)

    def stored_sums(pieces: Tensor) -> list[Tensor]:
        return [pool(route, layout, whole(pieces), plan.order, plan.out_rank)]

    if not plan.streamed:
        return stored(pieces)
    if aggr == "max":
        maxima = _Streamed.apply(TiledMaxima(plan, layout, act, channels), stored, pieces)
        return zero_empty_graphs(layout, list(maxima))
    (sums,) = _Streamed.apply(TiledSums(plan, layout, act, channels), stored_sums, pieces)
    return pool_all(route, layout, sums, plan.out_rank, mean)


def price_hidden(
    pricer: Pricer, plan: HiddenPlan, act: Activation, aggr: str, channels: int, like: Tensor
) -> Usage:
    """:func:`pool_hidden`, with its pieces. ``like`` is a weight of the layer."""
    if not plan.streamed:
        return _price_stored(pricer, plan, channels)
    entries = pricer.census.rows(plan.order) * channels
    # From order 5 on, the time goes to a tile's Bell(k) diagonals and not to its entries.
    work = entries * ceil(len(partitions(plan.order)) / len(partitions(4)))
    pieces = pricer.forms(plan.broadcast, plan.in_rank, channels)
    sums = pricer.forms(plan.pool, plan.out_rank, channels)
    if is_compiled(plan, act, aggr, like):
        forward, backward = price_scratch(pricer, plan, channels)
    else:
        tile = pricer.bytes(largest_tile(pricer.census, plan.order, channels, like.device.type))
        forward, backward = 3 * tile + sums, 5 * tile + (4 if aggr in EXTREMES else 1) * sums
    step = pricer.step(pieces + sums + forward, pieces, pieces + sums + backward, work)
    broadcasting = pricer.route(plan.broadcast, plan.in_rank, channels, pools=False)
    return broadcasting + step + pricer.route(plan.pool, plan.out_rank, channels, pools=True)


def _price_stored(pricer: Pricer, plan: HiddenPlan, channels: int) -> Usage:
    whole, pooled = (
        pricer.size(plan.order, channels),
        pricer.forms(plan.pool, plan.order - 1, channels),
    )
    step = pricer.step(2 * (whole + pooled), whole, 2 * (whole + pooled))
    broadcasting = pricer.route(plan.broadcast, plan.order, channels, pools=False)
    return broadcasting + step + pricer.route(plan.pool, plan.order, channels, pools=True)


def _pool_compiled(
    plan: HiddenPlan, layout: Layout, act: Activation, pieces: Sequence[Tensor], mean: bool
) -> list[Tensor]:
    """``pieces`` are of rank ``plan.in_rank``, or of ranks 1 and 2."""
    ranks = (1, 2) if len(pieces) == 2 else (plan.in_rank,)

    def stored(*pieces: Tensor) -> list[Tensor]:
        total = pieces[-1]
        if len(pieces) == 2:
            total = total + broadcast(plan.broadcast, layout, pieces[0], 1, 2)
        sums = pool(plan.pool, layout, _whole(plan, layout, act, total), plan.order, plan.out_rank)
        nodes = pool(plan.pool, layout, sums, plan.out_rank, 1)
        return [nodes, *pool_all(plan.pool, layout, sums, plan.out_rank, mean)[2:]]

    executor = CompiledSums(plan, layout, act, _channels(plan, pieces[-1]), ranks, mean)
    nodes, *pairs = _Streamed.apply(executor, stored, *pieces)
    return pool_all(plan.pool, layout, nodes, 1, mean) + pairs


def _channels(plan: HiddenPlan, pieces: Tensor) -> int:
    return pieces.size(1) // len(plan.broadcast.forms(plan.in_rank))


def _whole(plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor) -> Tensor:
    if plan.streamed:
        pricer = Pricer(layout.census, pieces.element_size(), grad=True)
        stored = _price_stored(pricer, plan, _channels(plan, pieces))
        check_cost(
            pricer.cost(stored.beside(stored.scratch)),  # The first derivative is kept too.
            f"create_graph=True stores a hidden tensor of order {plan.order}, which",
            layout.census,
        )
    return act(broadcast(plan.broadcast, layout, pieces, plan.in_rank, plan.order))


class _Streamed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, executor: Executor, stored: Callable[..., list[Tensor]], *pieces: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.executor, ctx.stored, ctx.count = executor, stored, len(pieces)
        outputs = executor.forward(pieces)
        ctx.save_for_backward(*pieces, *(outputs if executor.needs_outputs else ()))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        pieces, outputs = saved[: ctx.count], saved[ctx.count :]
        if not torch.is_grad_enabled():
            return None, None, *ctx.executor.backward(pieces, outputs, grads)
        # A second derivative needs a graph of the first, which would hold every tile anyway.
        pieces = [each if each.requires_grad else each.detach().requires_grad_() for each in pieces]
        return (
            None,
            None,
            *torch.autograd.grad(ctx.stored(*pieces), pieces, grads, create_graph=True),
        )
