"""The invariant graph network of Maron, Ben-Hamu, Shamir and Lipman."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, ReLU, Sequential

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn.functional.rows import max_readout
from pyg_univgnn.nn._lazy import Reader
from pyg_univgnn.nn._weights import glorot_linear
from pyg_univgnn.nn.layers.linear import EquivariantLinear
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.tensor import GraphTensor


class IGN(StackedModel):
    """The network of order 2 from `"Invariant and Equivariant Graph Networks"
    <https://arxiv.org/abs/1812.09902>`_. It separates no more graphs than message passing.

    Each layer is an :class:`EquivariantLinear` with means, and a ReLU. The maxima on and off the
    diagonal then go through an MLP. The paper classifies graphs; for a node the maxima are those
    of its row, and a pair is read as it is.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        hidden_channels: Channels of every layer.
        num_layers: How many equivariant layers.
        out_channels: Channels of the output; by default ``hidden_channels``.
        level: As in :class:`UniversalGNN`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
        mlp_channels: The MLP's hidden widths; by default those of the paper's code.

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``, ``edge_weight [E]``,
          ``edge_attr [E, edge_dim]``, ``batch [N]``
        - **output:** ``[..., rows, out_channels]``, with B, N or E rows by ``level``; for pairs, a
          ``GraphTensor`` that is ``[n, n, out_channels]`` for each graph

    Attributes:
        layers: An :class:`EquivariantLinear` for each layer.
        head: The MLP.

    >>> model = IGN(4, 16, 3, 2, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        level: str = "node",
        edge_dim: int | None = None,
        mlp_channels: Sequence[int] = (512, 256),
    ) -> None:
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, level, edge_dim)
        widths = [self._dense_channels, *[hidden_channels] * (num_layers - 1)]
        self.layers = ModuleList(EquivariantLinear(width, hidden_channels) for width in widths)
        if not isinstance(mlp_channels, Sequence):
            raise TypeError(f"mlp_channels is {mlp_channels!r}, expected widths such as (512, 256)")
        self.mlp_channels = [check_count("a width in mlp_channels", c, 1) for c in mlp_channels]
        self.head = Sequential()
        for shape in pairwise(self._head_widths):
            self.head.extend([glorot_linear(*shape), ReLU()])
        del self.head[-1]

    def _pairs(self, inputs: SparseBatch) -> GraphTensor:
        pairs = self._dense(inputs)
        for layer in self.layers:
            pairs = layer(pairs).apply(torch.relu)
        return pairs

    def _output(self, inputs: SparseBatch) -> Tensor:
        return self.head(self._at_level(self._pairs(inputs), inputs, max_readout))

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return max_readout(self._pairs(inputs), 1).values

    @property
    def _head_widths(self) -> tuple[int, ...]:
        read = self.hidden_channels * (1 if self._out_order == 2 else 2)
        return read, *self.mlp_channels, self.out_channels

    @property
    def _like(self) -> Tensor:
        return cast(Tensor, self.layers[0].bias)

    def _readers(self) -> list[Reader]:
        return [Reader("layers.0", 1)]

    @property
    def _body(self) -> list[Module]:
        return [self.layers]

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width, depth = self.hidden_channels, len(self.layers)
        pairs = Footprint(
            2, held=2 * self._dense_channels, saved=3 * depth * width, scratch=4 * width
        )
        nodes = Footprint(1, saved=4 * width, scratch=8 * width)
        layers = depth * (nodes + Footprint(2, work=3 * width))
        return pairs + layers + self._head_footprint(*self._head_widths[:-1])
