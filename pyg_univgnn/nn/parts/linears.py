"""Linear maps of what a batch comes with, each drawn to suit its input."""

from collections.abc import Sequence
from functools import partial
from math import sqrt

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch_geometric.nn import Linear

from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._ops.deferrable import apply_in_one_pass

FIRST_SIZE = 0.35
"""The deviation of each term of the first state on pairs. The blocks normalise the state, so with a
smaller one their updates count for more, and the encoders learn in fewer steps.
"""

FEATURE_GAIN = 2
"""How much more than its presence a node's or an edge's only feature weighs at first."""


class WithPresence(Linear):  # type: ignore[misc]
    """A linear map whose first input says that a node or an edge is there.

    At first that input adds ``variance`` to the output. ``features`` may be 0, or -1 to take it
    from the first call.

    Weights of size 1 / sqrt(features) suit features that are all active, but leave a one-hot vector
    far below that constant. Those of size 1 suit only one-hot vectors. Ours are midway between.

    Shapes:
        - **input:** ``[rows, 1 + features]``
        - **output:** ``[rows, out_channels]``

    >>> WithPresence(3, 8, variance=1)(torch.ones(5, 4)).shape
    torch.Size([5, 8])
    """

    __deepcopy__ = None  # That of PyG 2.6 would return a plain Linear.

    def __init__(self, features: int, out_channels: int, variance: float) -> None:
        self.variance = variance
        super().__init__(LAZY if features == LAZY else 1 + features, out_channels, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.in_channels != LAZY:
            self.weight.normal_(std=sqrt(self.variance))
            self.weight[:, 1:] *= FEATURE_GAIN / max(self.in_channels - 1, 1) ** 0.25


class Affine(Linear):  # type: ignore[misc]
    """Several affine maps of one input, side by side, each drawn with its own gain.

    The bias is the first column of ``weight``, so that ``features`` may be 0.

    Shapes:
        - **input:** ``[rows, features]``, dense or sparse
        - **output:** ``[rows, sum(widths)]``

    >>> Affine(3, widths=[8, 2], gains=[1, 0.1])(torch.ones(5, 3)).shape
    torch.Size([5, 10])
    """

    __deepcopy__ = None  # That of PyG 2.6 would return a plain Linear.

    def __init__(self, features: int, widths: Sequence[int], gains: Sequence[float]) -> None:
        self.widths, self.gains = widths, gains
        super().__init__(LAZY if features == LAZY else 1 + features, sum(widths), bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.in_channels != LAZY:
            for part, gain in zip(self.weight.split(self.widths), self.gains, strict=True):
                part.normal_(std=gain / sqrt(self.in_channels))
            # A bias as large as the weights would drown features that are mostly zero.
            self.weight[:, 0] /= sqrt(self.in_channels)

    def initialize_parameters(self, module: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        """PyG's hook, which gives a lazy weight its width. Here that has a column for the bias."""
        super().initialize_parameters(module, (torch.empty(0, 1 + inputs[0].size(1)),))

    def forward(self, x: Tensor) -> Tensor:
        bias, weight = self.weight.split([1, x.size(1)], dim=1)
        return apply_in_one_pass(partial(linear, weight=weight, bias=bias.squeeze(1)), x)


class HopEmbedding(torch.nn.Linear):
    """An embedding of one-hot hop counts. A product has a faster gradient than a look-up here.

    Shapes:
        - **input:** ``[pairs, hops + 1]``
        - **output:** ``[pairs, out_channels]``

    >>> HopEmbedding(2, 8)(torch.eye(3)).shape
    torch.Size([3, 8])
    """

    def __init__(self, hops: int, out_channels: int) -> None:
        super().__init__(hops + 1, out_channels, bias=False)

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight, std=1.4 * FIRST_SIZE)

    def forward(self, counts: Tensor) -> Tensor:
        # In this layout, the weight's gradient is a product that the CPU does several times faster.
        return counts @ self.weight.t().contiguous()
