"""The middle of an equivariant linear map, between pooling its input and broadcasting its output.

Channels are mixed there, where the tensors are smallest. Each rank takes one matrix product, from
its *sources*, the pooled forms of the input, to its *targets*, the forms of the output.
"""

from collections.abc import Sequence
from math import factorial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels.reference import rows
from pyg_univgnn._ops.admission import planned
from pyg_univgnn._ops.library import define
from pyg_univgnn._ops.matmul import matmul
from pyg_univgnn._ops.routes import follow, num_forms

Sides = tuple[int, int]
"""A number for the input of a linear map, and one for its output."""


class Term(NamedTuple):
    """One rank's share of a linear map's output, not yet multiplied out."""

    rank: int
    sources: Tensor
    """``[rows, sources * in_channels]``."""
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
    """Return a term for each rank of ``pooled``.

    ``weight`` is in the diagram basis, with its operators in the order of the plan's stages.
    """
    wide = sums and product_dtype(weight) == torch.float16  # A sum could pass its 65,504.
    weight = widen(weight) if wide else weight
    grids = [
        (factorial(rank), *(num_forms(Route(order, min(orders)), rank) for order in orders))
        for rank in range(len(pooled))
    ]
    terms = []
    for rank, part in enumerate(weight.split([a * b * c for a, b, c in grids])):
        # The targets of rank 0 are the bias patterns, in the same order.
        sources, grid = pooled[rank].to(weight.dtype), part.unflatten(0, grids[rank])
        terms.append(Term(rank, sources, grid, None if rank else bias, wide))
    return terms


def mix(route: Route, packing: Packing, terms: Sequence[Term], rank: int) -> Tensor:
    """Return the terms' sum, as the route's forms of ``rank``, in at least single precision."""
    first, *others = sorted(terms, key=lambda term: term.rank)
    total, reached = _add_term(None, packing, first), first.rank
    for term in others:
        total = _add_term(follow(route, packing, total, reached, term.rank), packing, term)
        reached = term.rank
    return follow(route, packing, total, reached, rank)


@planned
def map_footprint(orders: Sides, channels: Sides, ranks: Sides) -> Footprint:
    """Return the footprint of a linear map, without its input.

    ``ranks`` are the highest whose forms are stored. They are the ``orders``, except on the side of
    a hidden tensor that is streamed.
    """
    total = Footprint()
    for rank in range(max(ranks) + 1):
        widths, ids = [0, 0], 2 * rank  # The ids stand for the index tables.
        for side in (side for side in (0, 1) if rank <= ranks[side]):
            route = Route(orders[side], min(orders))
            widths[side] = channels[side] * num_forms(route, rank)
            ids += 2 * num_forms(route, max(rank - 1, 0))
        permuted = factorial(rank) * min(widths) if rank > 1 else 0
        ids += 3 * factorial(rank) if permuted else 0
        sources = 0 if rank == orders[0] > 1 else widths[0]  # The input is read where it is.
        stored = sources + permuted + widths[1]
        total += Footprint(
            rank,
            held=ids,
            saved=sources + permuted,
            scratch=stored + sources,
            work=sum(widths) + permuted,
        )
    return total


def product_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with ``weight``, which autocast may narrow."""
    device = weight.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def _add_term(total: Tensor | None, packing: Packing, term: Term) -> Tensor:
    """Return ``total``, which may be overwritten, plus the term.

    The axes of the rows are permuted in every way, on whichever side of the product is narrower.
    """
    rank, sources, grid, bias, wide = term
    if wide:
        with torch.autocast(grid.device.type, enabled=False):
            return _add_term(total, packing, Term(rank, sources, grid, bias, False))
    in_width, out_width = sources.size(1), grid.size(2) * grid.size(4)
    in_place = not is_traced()  # Under vmap, the term may be batched where the total is not.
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


def _gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> list[Tensor]:
    sizes, rank, collect, inverse = kept
    return [_permute(grads[0], sizes, rank, not collect, not inverse)]


_permute = define(
    "permute_axes(Tensor values, Tensor sizes, int rank, bool collect, bool inverse) -> Tensor",
    _run,
    _shape,
    _gradient,
    keep=lambda out, values, sizes, *options: ([sizes], options),
)
