"""The invariant graph network of Maron, Ben-Hamu, Shamir and Lipman."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn import ModuleList, ReLU, Sequential

from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.nn.linear import EquivariantLinear
from pyg_univgnn.nn.models.maxima import MaximaModel, glorot_linear
from pyg_univgnn.packed.pyg_arguments import SparseBatch
from pyg_univgnn.packed.tensor import densify


class IGN(MaximaModel):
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

    >>> model = IGN(4, 16, 3, 2, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    _body = ("layers",)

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
        for shape in pairwise([self._read_channels, *self.mlp_channels, self.out_channels]):
            self.head.extend([glorot_linear(*shape), ReLU()])
        del self.head[-1]

    def _rows(self, inputs: SparseBatch) -> Tensor:
        out = self.head(self._read_pairs(self._pairs(inputs), inputs.edges))
        return inputs.graphs.spread(out, self._out_order)

    def _pairs(self, inputs: SparseBatch) -> Tensor:
        pairs = densify(inputs)
        for layer in self.layers:
            pairs = pairs.with_values(layer(pairs).values.relu())
        return pairs.values

    @property
    def _layers(self) -> list[EquivariantLinear]:
        return cast(list[EquivariantLinear], list(self.layers))

    @property
    def _dtype(self) -> torch.dtype:
        return self._layers[0].weight.dtype

    def _price_head(self, pricer: Pricer, rows: int) -> Usage:
        widths = [self._read_channels, *self.mlp_channels, self.out_channels]
        widest, saved = pricer.bytes(rows * max(widths)), pricer.bytes(rows * sum(widths[:-1]))
        read = pricer.bytes(rows * self._read_channels)
        return pricer.step(read + 2 * widest, saved, 2 * widest, rows * sum(widths))

    def _price_body(self, pricer: Pricer) -> Usage:
        state = pricer.narrow(pricer.size(2, self.hidden_channels))
        relu = pricer.step(2 * state, state, 2 * state)
        total = self._price_dense(pricer, self._layers[0]._price) + relu
        for layer in self._layers[1:]:
            total += (layer._price(pricer) + relu).beside(0 if pricer.grad else state)
        work = Usage(work=pricer.census.rows(2) * self.hidden_channels)
        return total + work + self._price_maxima(pricer)

    def _materialize_dense(self, channels: int) -> int:
        self._layers[0]._materialize(channels)
        return self._layers[0].in_channels

    def _first_weight(self) -> str:
        return "layers.0.weight"
