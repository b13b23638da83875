"""Pool and broadcast along a route, on packed rows.

The two are adjoint, so each is the other's backward pass, to any order of derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pyg_univgnn.algebra.pooling import Pooling, Route
from pyg_univgnn.packed.layout import Layout


def pool(route: Route, layout: Layout, roots: Sequence[Tensor]) -> Sequence[Tensor]:
    """The route's leaves, summed from its roots in at least single precision."""
    return _Pool.apply(route, layout, *map(widen, roots))


def broadcast(route: Route, layout: Layout, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    """The route's roots, each the sum of its leaves broadcast, in at least single precision."""
    return _Broadcast.apply(route, layout, *map(widen, leaves))


def widen(values: Tensor) -> Tensor:
    """Half precision overflows, and drops small terms, in a long sum."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, layout: Layout, *roots: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.layout = route, layout
        forms = {form: root.contiguous() for form, root in zip(route.roots, roots, strict=True)}
        for child, parent, summed in route.steps:
            if summed is None:
                diagonal = layout.select(child.rank, child.pattern)
                forms[child] = forms[parent].index_select(0, diagonal)
            else:
                # List the parent's rows with the summed axis last: each fibre is then one bag.
                axes = list(range(child.rank))
                axes.insert(parent.kept.index(summed), child.rank)
                rows = layout.select(parent.rank, tuple(axes))
                bags = layout.fibre_start(child.rank)
                # Detached, or embedding_bag prepares for a backward pass of its own.
                forms[child] = embedding_bag(rows, forms[parent].detach(), bags, mode="sum")
        return tuple(forms[leaf] for leaf in route.leaves)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Broadcast.apply(ctx.route, ctx.layout, *grads)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, layout: Layout, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.layout = route, layout
        given = dict(zip(route.leaves, leaves, strict=True))
        # Only these are ours to change in place.
        totals: dict[Pooling, Tensor] = {}
        for child, parent, summed in reversed(route.steps):
            piece = totals.pop(child) if child in totals else given[child]
            if summed is None:
                if parent not in totals:
                    totals[parent] = given[parent].clone()
                totals[parent].index_add_(0, layout.select(child.rank, child.pattern), piece)
                continue
            axes = tuple(map(parent.kept.index, child.kept))
            total = piece.contiguous().index_select(0, layout.select(parent.rank, axes))
            earlier = totals.get(parent, given.get(parent))
            totals[parent] = total if earlier is None else total.add_(earlier)
        return tuple(totals[root] if root in totals else given[root] for root in route.roots)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Pool.apply(ctx.route, ctx.layout, *grads)
