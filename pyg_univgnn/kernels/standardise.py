"""Give each channel of each graph's order-2 tensor mean 0 and variance 1."""

from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.kernels.compiled.launch_scores import (
    compiled_gradient,
    compiled_scores,
    is_compiled,
)
from pyg_univgnn.kernels.fibres import mean_last, repeat_last
from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.precision import widen


def standardise(layout: Layout, values: Tensor, terms: Tensor, eps: float) -> Tensor:
    """``(values - mean) / sqrt(variance + eps)`` on packed rows, in at least single precision.

    The values are first divided by ``sqrt(terms)``, which is ``[B, 1]`` in the order of the layout.
    That is the same as multiplying ``eps``, and so takes no pass over them.
    """
    values = widen(values)
    return _Scores.apply(layout, values, terms.to(values.dtype) * eps)[0]


class _Scores(torch.autograd.Function):
    """Returns the scales too: a gradient that reads only outputs can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, values: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        if is_compiled(values):
            scores, scales = compiled_scores(layout, values, eps)
        else:
            scores = values - _spread(layout, mean_last(layout, values, 2, 0))
            scales = (mean_last(layout, scores.square(), 2, 0) + eps).rsqrt()
            scores *= _spread(layout, scales)
        ctx.layout = layout
        ctx.save_for_backward(scores, scales)
        ctx.set_materialize_grads(False)
        return scores, scales

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, grad_scales: Tensor | None
    ) -> tuple[None, Tensor, None]:
        layout, (scores, scales) = ctx.layout, ctx.saved_tensors
        grad = torch.zeros_like(scores) if grad is None else grad
        if grad_scales is None and not torch.is_grad_enabled() and is_compiled(scores):
            return None, compiled_gradient(layout, scores, scales, grad), None
        shift, stretch = (mean_last(layout, each, 2, 0) for each in (grad, grad * scores))
        if grad_scales is not None:
            stretch = stretch + grad_scales * scales / layout.sizes.clamp(min=1).square()[:, None]
        rest = grad - _spread(layout, shift) - scores * _spread(layout, stretch)
        return None, rest * _spread(layout, scales), None


def _spread(layout: Layout, by_graph: Tensor) -> Tensor:
    return repeat_last(layout, by_graph, 0, 2)
