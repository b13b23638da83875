"""Broadcast, activate and pool a hidden tensor, streaming it where it would be the largest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.compiled.launch import CompiledSums, is_compiled
from pyg_univgnn.kernels.extremes import pool_extremes, zero_empty_graphs
from pyg_univgnn.kernels.routes import broadcast, pool, pool_all
from pyg_univgnn.kernels.tiled import TiledMaxima, TiledSums
from pyg_univgnn.packed.layout import Layout


class Executor(Protocol):
    """Pools a hidden tensor from its pieces, and differentiates that once, without storing it."""

    needs_outputs: bool

    def forward(self, pieces: Tensor) -> list[Tensor]: ...

    def backward(
        self, pieces: Tensor, outputs: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> Tensor: ...


def pool_hidden(
    plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor, aggr: str
) -> list[Tensor]:
    """From the pieces, through ``act``, to the forms of each rank that a projection reads."""
    if aggr == "min":
        return [-forms for forms in pool_hidden(plan, layout, lambda z: -act(z), pieces, "max")]

    route, mean = plan.pool, aggr == "mean"
    channels = pieces.size(1) // len(plan.broadcast.forms(plan.in_rank))

    def whole(pieces: Tensor) -> Tensor:
        return act(broadcast(plan.broadcast, layout, pieces, plan.in_rank, plan.order))

    def stored(pieces: Tensor) -> list[Tensor]:
        if aggr == "max":
            return pool_extremes(route, layout, whole(pieces), aggr)
        return pool_all(route, layout, whole(pieces), plan.order, mean)

    def stored_sums(rank: int, pieces: Tensor) -> list[Tensor]:
        return [pool(route, layout, whole(pieces), plan.order, rank)]

    if not plan.streamed:
        return stored(pieces)
    if aggr == "max":
        maxima = _Streamed.apply(TiledMaxima(plan, layout, act, channels), stored, pieces)
        return zero_empty_graphs(layout, list(maxima))
    if is_compiled(plan, act, pieces):
        nodes, *pairs = _Streamed.apply(
            CompiledSums(plan, layout, act, channels, mean),
            lambda pieces: stored_sums(1, pieces) + stored(pieces)[2:],
            pieces,
        )
        return pool_all(route, layout, nodes, 1, mean) + pairs
    executor = TiledSums(plan, layout, act, channels)
    (sums,) = _Streamed.apply(executor, partial(stored_sums, plan.out_rank), pieces)
    return pool_all(route, layout, sums, plan.out_rank, mean)


class _Streamed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, executor: Executor, stored: Callable[[Tensor], list[Tensor]], pieces: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.executor, ctx.stored = executor, stored
        outputs = executor.forward(pieces)
        ctx.save_for_backward(pieces, *(outputs if executor.needs_outputs else ()))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pieces, *outputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative needs a graph of the first, which would hold every tile anyway.
            (grad,) = torch.autograd.grad(ctx.stored(pieces), pieces, grads, create_graph=True)
            return None, None, grad
        return None, None, ctx.executor.backward(pieces, outputs, grads)
