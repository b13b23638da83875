"""Linear maps of what a batch comes with. The width of features may be lazy or zero."""

from collections.abc import Sequence
from math import sqrt
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch_geometric.nn import Linear

from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table


class WithPresence(Linear):  # type: ignore[misc]
    """The first input says that a node or an edge is there. It weighs as much as all the others."""

    __deepcopy__ = None  # PyG 2.6 would return a plain Linear.

    def __init__(self, features: int, out_channels: int, variance: float) -> None:
        self.variance = variance
        super().__init__(LAZY if features == LAZY else 1 + features, out_channels, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.in_channels != LAZY:
            self.weight.normal_(std=sqrt(self.variance))
            self.weight[:, 1:] /= sqrt(max(self.in_channels - 1, 1))


class Affine(Linear):  # type: ignore[misc]
    """Several maps of one input, side by side, each drawn with its own gain.

    The bias is the first column of ``weight``, as PyG's ``Linear`` needs at least one.
    """

    __deepcopy__ = None  # As above.

    def __init__(self, features: int, widths: Sequence[int], gains: Sequence[float]) -> None:
        self.widths, self.gains = widths, gains
        super().__init__(LAZY if features == LAZY else 1 + features, sum(widths), bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.in_channels != LAZY:
            for part, gain in zip(self.weight.split(self.widths), self.gains, strict=True):
                part.normal_(std=gain / sqrt(self.in_channels))
            self.weight[:, 0] /= sqrt(self.in_channels)  # Or it would drown sparse features.

    def forward(self, x: Tensor) -> Tensor:
        bias, weight = self.weight.split([1, x.size(1)], dim=1)
        return linear(x, weight, bias.squeeze(1))


class HopEmbedding(torch.nn.Linear):
    """Of :func:`one_hot_hops`. A product has a faster gradient than a look-up in so few rows."""

    def __init__(self, hops: int, out_channels: int) -> None:
        super().__init__(hops + 1, out_channels, bias=False)

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight)

    def forward(self, counts: Tensor) -> Tensor:
        # In this layout, the weight's gradient is a product that the CPU does several times faster.
        return counts @ self.weight.t().contiguous()


def one_hot_hops(inputs: SparseBatch) -> Tensor:
    """One-hot, for each local pair. Equal supports may have been found with other ``hops``."""
    support = cast(Support, inputs.support)
    return _one_hot(inputs.edges, support, support.hops + 1, inputs.x.dtype)


@table
def _one_hot(edges: Edges, support: Support, width: int, dtype: torch.dtype) -> Tensor:
    zeros = support.pairs.new_zeros(support.num_rows(2), width, dtype=dtype)
    return zeros.scatter_(1, support.distance.unsqueeze(1), 1)
