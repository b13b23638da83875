"""Linear maps whose adjoint is known, which makes it their backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

Map = Callable[[Tensor], Tensor]


def apply_linear(function: Map, adjoint: Map, values: Tensor) -> Tensor:
    """``function(values)``, with derivatives of any order. Both maps must return new memory."""
    if torch.is_grad_enabled() and values.requires_grad:
        return _Linear.apply(function, adjoint, values)
    return function(values)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Map, adjoint: Map, values: Tensor) -> Tensor:
        ctx.maps = adjoint, function
        # Autograd would forbid changing the result in place if it were a view.
        return function(values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, apply_linear(ctx.maps[0], ctx.maps[1], grad)


def sum_bags(values: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """Cut ``rows`` at ``starts``, and add up the ``values`` of each part."""
    # With a gradient, or with strides, embedding_bag takes a slower path.
    values = values.detach() if values.requires_grad else values
    return embedding_bag(rows, values.contiguous(), starts, mode="sum")
