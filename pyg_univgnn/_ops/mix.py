"""An equivariant linear map: mix channels between pooling and broadcasting, at their smallest."""

from collections.abc import Sequence
from dataclasses import replace
from math import factorial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.plan import LinearPlan
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._algebra.pricing import Pricer, Tables, Usage
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels.reference import rows
from pyg_univgnn._ops.library import define
from pyg_univgnn._ops.matmul import matmul
from pyg_univgnn._ops.routes import follow, num_forms, price_route


class Term(NamedTuple):
    """One stage's share of a linear map's output, not yet multiplied out."""

    rank: int
    sources: Tensor
    weight: Tensor
    """``[permutations, sources, targets, in_channels, out_channels]``."""
    bias: Tensor | None
    wide: bool
    """Whether the product must stay in single precision."""


def split_terms(
    orders: tuple[int, int],
    pooled: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    sums: bool,
) -> list[Term]:
    """``weight`` is in the diagram basis, with its operators in the order of the plan's stages."""
    wide = sums and product_dtype(weight) == torch.float16  # Its range ends at 65,504.
    weight = widen(weight) if wide else weight
    grids = [
        (factorial(rank), *(num_forms(Route(order, min(orders)), rank) for order in orders))
        for rank in range(len(pooled))
    ]
    terms = []
    for rank, part in enumerate(weight.split([a * b * c for a, b, c in grids])):
        # The targets of rank 0 are the bias patterns, in the same order.
        own = part.unflatten(0, grids[rank]), None if rank else bias
        terms.append(Term(rank, pooled[rank].to(weight.dtype), *own, wide))
    return terms


def mix(route: Route, packing: Packing, terms: Sequence[Term], rank: int) -> Tensor:
    """The sum of the terms, as the route's forms of ``rank``, in at least single precision."""
    first, *others = sorted(terms, key=lambda term: term.rank)
    total, reached = _add_term(None, packing, first), first.rank
    for term in others:
        total = _add_term(follow(route, packing, total, reached, term.rank), packing, term)
        reached = term.rank
    return follow(route, packing, total, reached, rank)


def product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of a matrix product with ``weight``, which autocast may narrow."""
    device = weight.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def _add_term(total: Tensor | None, packing: Packing, term: Term) -> Tensor:
    """One matrix product, with the permutations on its narrower side. May overwrite ``total``."""
    rank, sources, grid, bias, wide = term
    if wide:
        with torch.autocast(grid.device.type, enabled=False):
            return _add_term(total, packing, Term(rank, sources, grid, bias, False))
    in_width, out_width = sources.size(1), grid.size(2) * grid.size(4)
    in_place = not is_traced()  # Under vmap, only one may be stacked.
    if rank > 1 and in_width > out_width:
        products = matmul(sources, grid.permute(1, 3, 0, 2, 4).reshape(in_width, -1))
        added = _permute(products, packing.key, rank, True, False)
    else:
        sources = _permute(sources, packing.key, rank, False, False) if rank > 1 else sources
        matrix = grid.transpose(2, 3).reshape(-1, out_width)
        if total is not None and bias is None and total.dtype == product_dtype(grid):
            return (total.addmm_ if in_place else total.addmm)(sources, matrix)
        added = matmul(sources, matrix)
    added = widen(added) if bias is None else widen(added) + bias.flatten()
    if total is None:
        return added
    return total.add_(added) if in_place else total + added


def _run(values: Tensor, sizes: Tensor, rank: int, collect: bool, inverse: bool) -> Tensor:
    kernel = rows.collect if collect else rows.spread
    return kernel(Layout.of(sizes, values.device), values, rank, inverse)


def _shape(values: Tensor, sizes: Tensor, rank: int, collect: bool, inverse: bool) -> Tensor:
    width = values.size(1) // factorial(rank) if collect else values.size(1) * factorial(rank)
    return values.new_empty(values.size(0), width)


def _gradient(needs: Any, grads: Sequence[Tensor], *kept: Any) -> list[Tensor]:
    sizes, rank, collect, inverse = kept
    return [_permute(grads[0], sizes, rank, not collect, not inverse)]


_permute = define(
    "permute_axes(Tensor values, Tensor sizes, int rank, bool collect, bool inverse) -> Tensor",
    _run,
    _shape,
    _gradient,
    keep=lambda out, values, sizes, *options: ([sizes], options),
)


def price_lift(
    pricer: Pricer, plan: LinearPlan, in_channels: int, out_channels: int, top: int
) -> Usage:
    """From a tensor to the forms that add up to a map's output, up to rank ``top``."""
    order = plan.pool.order
    whole, pooled = pricer.size(order, in_channels), pricer.forms(plan.pool, order - 1, in_channels)
    copied = whole if order < 2 or pricer.itemsize < 4 else 0  # It is packed, or widened.
    # The input's gradient comes in a second part if some operators carry it through whole.
    parts = 1 + (plan.pool.max_rank == order and not pricer.holds_input)
    inner = replace(pricer, grad=pricer.grad and pricer.input_grad)
    pooling = inner.step(copied + 2 * pooled, whole * (order < 2), parts * whole + 2 * pooled)
    mixing = _price_mix(pricer, plan, in_channels, out_channels, top, inner.grad)
    mixing = mixing.beside(0 if inner.grad else copied + pooled)
    return price_route(inner, plan.pool, order, in_channels, True) + pooling + mixing


def price_projection(pricer: Pricer, plan: LinearPlan, in_channels: int, channels: int) -> Usage:
    """A map whose input is already pooled."""
    forms = pricer.forms(plan.pool, plan.pool.max_rank, in_channels)
    mixing = _price_mix(pricer, plan, in_channels, channels, plan.broadcast.order, pricer.grad)
    return mixing.beside(0 if pricer.grad else forms) + price_output(pricer, plan, channels)


def price_output(pricer: Pricer, plan: LinearPlan, channels: int) -> Usage:
    """Broadcasting, and the copies that put the result in the caller's order and precision."""
    order = plan.broadcast.order
    copied = pricer.size(order, channels) if order < 2 or pricer.itemsize < 4 else 0
    return price_route(pricer, plan.broadcast, order, channels, False) + pricer.step(3 * copied)


def _price_mix(
    pricer: Pricer, plan: LinearPlan, in_channels: int, channels: int, top: int, to_sources: bool
) -> Usage:
    tables, forward, saved, backward = Usage(), 0, 0, 0
    for stage in plan.stages:
        rank, copies = stage.rank, len(stage.permutations)
        sources, targets = len(stage.sources) * in_channels, len(stage.targets) * channels
        spread = sources <= targets
        permuted = copies * min(sources, targets) if copies > 1 else 0
        forward += pricer.size(rank, permuted + (0 if spread and rank else targets))
        own = sources if rank < plan.pool.order else 0  # Or they are the caller's tensor.
        saved += pricer.size(rank, max(permuted, sources) if spread else own)
        # The weights' gradient needs permuted copies only if the products were permuted.
        permutes_back = pricer.grad and (to_sources or not spread)
        backward += pricer.size(rank, permuted * permutes_back + sources * to_sources)
        if copies > 1:
            count = copies * (4 if permutes_back else 2 if spread else 3)
            work = pricer.census.rows(rank) * permuted
            tables += Usage(work=work, tables=(Tables("permutations", rank, count),))
    out = pricer.forms(plan.broadcast, top, channels)
    return tables + pricer.step(forward + out, pricer.narrow(saved), pricer.narrow(backward) + out)
