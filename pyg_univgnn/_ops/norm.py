"""The operator behind ``graph_norm``: standard scores over each graph, in each channel."""

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from torch import Tensor

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels import choose, reference
from pyg_univgnn._ops.contract import contract
from pyg_univgnn._ops.library import define
from pyg_univgnn._ops.twins import pull_back


def standardise(packing: Packing, order: int, values: Tensor, eps: float, summed: int) -> Tensor:
    """``(values - mean) / sqrt(variance + eps * n**summed)``."""
    terms = packing.graph_size(0).clamp(min=1).to(values.dtype).pow(summed).unsqueeze(1)
    return _scores(values, eps * terms, packing.key, order)[0]


def _run(values: Tensor, eps: Tensor, sizes: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """The scores ``[rows, C]``, and each graph's scales ``[B, C]``, one over its deviations.

    With the scales as an output, the gradient reads only outputs, and can be differentiated again.
    """
    kernel = choose("scores", values, order, values.size(1))
    layout = Layout.of(sizes, values.device)
    layout.check_rows(values, order)
    return kernel.run(layout, order, values, eps)


def _shape(values: Tensor, eps: Tensor, sizes: Tensor, order: int) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), values.new_empty(eps.size(0), values.size(1))


def _gradient(needs: Sequence[bool], grads: Sequence[Tensor | None], *kept: Any) -> list[Tensor]:
    (grad, grad_scales), (scores, scales, sizes, order) = grads, kept
    parts = [] if grad is None else [_scores_gradient(scores, scales, grad, sizes, order)]
    if grad_scales is not None:
        # Only a second derivative gets here. A Packing counts an order's rows by a tensor with
        # as many. The scores serve for their own order, and no lower order is asked for.
        packing = Packing(sizes, scores.device, *[scores] * order)
        terms = packing.graph_size(0).clamp(min=1).pow(order).unsqueeze(1)
        stretch = grad_scales * scales.square() / terms
        parts.append(-scores * contract(f"->{ascii_letters[:order]}", packing, [stretch]))
    return [sum(parts[1:], parts[0])]


def _run_gradient(
    scores: Tensor, scales: Tensor, grad: Tensor, sizes: Tensor, order: int
) -> Tensor:
    kernel = choose("scores", scores, order, scores.size(1))
    return kernel.gradient(Layout.of(sizes, scores.device), order, scores, scales, grad)


def _second_gradient(
    needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any
) -> Sequence[Tensor]:
    *inputs, sizes, order = kept
    layout = Layout.of(sizes, inputs[0].device)
    return pull_back(lambda *args: [reference.scores.gradient(layout, order, *args)], inputs, grads)


_scores = define(
    "scores(Tensor values, Tensor eps, Tensor sizes, int order) -> (Tensor, Tensor)",
    _run,
    _shape,
    _gradient,
    keep=lambda out, values, eps, sizes, order: ([*out, sizes], [order]),
)
_scores_gradient = define(
    "scores_gradient(Tensor scores, Tensor scales, Tensor grad, Tensor sizes, int order) -> Tensor",
    _run_gradient,
    lambda scores, *_: scores.new_empty(scores.shape),
    _second_gradient,
    keep=lambda out, *args: (args[:-1], args[-1:]),
)
