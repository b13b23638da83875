"""Standard scores within each graph and channel."""

from torch import Tensor

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.reference.rows import sum_last


def run(layout: Layout, order: int, values: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores, and the scales ``[graphs, C]``, which are ``1 / sqrt(variance + eps)``."""
    graph = layout.graph(order)
    scores = values - _mean(layout, order, values).index_select(0, graph)
    scales = (_mean(layout, order, scores.square()) + eps).rsqrt()
    return scores.mul_(scales.index_select(0, graph)), scales


def gradient(layout: Layout, order: int, scores: Tensor, scales: Tensor, grad: Tensor) -> Tensor:
    """Return the gradient of the values, given ``grad``, which is that of their scores."""
    graph = layout.graph(order)
    rest = grad - _mean(layout, order, grad).index_select(0, graph)
    rest = rest - scores * _mean(layout, order, grad * scores).index_select(0, graph)
    return rest * scales.index_select(0, graph)


def _mean(layout: Layout, order: int, values: Tensor) -> Tensor:
    return sum_last(layout, values, order, 0) / layout.sizes.clamp(min=1).pow(order).unsqueeze(1)
