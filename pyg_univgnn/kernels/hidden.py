"""Broadcast, activate and pool a hidden tensor, streaming it where it would be the largest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.algebra.pooling import Route
from pyg_univgnn.kernels.routes import broadcast, pool
from pyg_univgnn.kernels.tiles import by_size, tiles
from pyg_univgnn.packed.layout import Layout

Activation = Callable[[Tensor], Tensor]


def pool_hidden(
    plan: HiddenPlan, layout: Layout, act: Activation, pieces: Sequence[Tensor]
) -> Sequence[Tensor]:
    """From the roots of ``plan.merge``, through ``act``, to the leaves of ``plan.finish``."""
    run = _Streamed.apply if plan.streamed else _stored
    return pool(plan.finish, layout, run(plan, layout, act, *pieces))


def _stored(plan: HiddenPlan, layout: Layout, act: Activation, *pieces: Tensor) -> Sequence[Tensor]:
    (preactivation,) = broadcast(plan.broadcast, layout, pieces)
    return pool(plan.pool, layout, [act(preactivation)])


class _Streamed(torch.autograd.Function):
    """Computes each tile, pools it at once, and computes it again on the way back."""

    @staticmethod
    def forward(
        ctx: Any, plan: HiddenPlan, layout: Layout, act: Activation, *pieces: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.plan, ctx.layout, ctx.act = plan, layout, act
        ctx.save_for_backward(*pieces)
        pooled = _zeros(plan.pool, layout, pieces[0])
        for (n, count), sources, targets in zip(
            layout.groups,
            by_size(plan.broadcast, layout, pieces),
            by_size(plan.pool, layout, pooled),
            strict=True,
        ):
            for tile in tiles(n, count, plan.order, pieces[0].size(1)):
                tile.pool_into(plan.pool, act(tile.broadcast(plan.broadcast, sources)), targets)
        return pooled

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, layout, act, pieces = ctx.plan, ctx.layout, ctx.act, ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative needs a graph of the first, which would hold every tile anyway.
            inputs = [piece.view_as(piece).requires_grad_() for piece in pieces]
            outputs = _stored(plan, layout, act, *inputs)
            return None, None, None, *torch.autograd.grad(outputs, inputs, grads, create_graph=True)
        piece_grads = _zeros(plan.broadcast, layout, pieces[0])
        for (n, count), sources, upstream, targets in zip(
            layout.groups,
            by_size(plan.broadcast, layout, [piece.detach() for piece in pieces]),
            by_size(plan.pool, layout, [grad.contiguous() for grad in grads]),
            by_size(plan.broadcast, layout, piece_grads),
            strict=True,
        ):
            for tile in tiles(n, count, plan.order, pieces[0].size(1)):
                preactivation = tile.broadcast(plan.broadcast, sources).requires_grad_()
                with torch.enable_grad():
                    hidden = act(preactivation)
                hidden_grad = tile.broadcast(plan.pool, upstream)
                (grad,) = torch.autograd.grad(hidden, preactivation, hidden_grad)
                tile.pool_into(plan.broadcast, grad, targets)
        return None, None, None, *piece_grads


def _zeros(route: Route, layout: Layout, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_zeros(layout.num_rows(form.rank), like.size(1)) for form in route.leaves)
