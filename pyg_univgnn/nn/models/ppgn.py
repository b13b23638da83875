"""The provably powerful graph network of Maron, Ben-Hamu, Serviansky and Lipman."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import ModuleList, ReLU, Sequential

from pyg_univgnn.algebra.options import LAZY
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.clique import clique_product, clique_sides, price_clique
from pyg_univgnn.nn.models.maxima import MaximaModel, glorot_linear
from pyg_univgnn.nn.weights import materialize_linear
from pyg_univgnn.packed.pyg_arguments import SparseBatch
from pyg_univgnn.packed.tensor import GraphTensor, densify


class PPGN(MaximaModel):
    r"""The network of `"Provably Powerful Graph Networks" <https://arxiv.org/abs/1905.11136>`_.

    .. math::
        X'_{ij} = W \Big[ X_{ij} \,\Big\|\, \sum_k m_1(X_{ik}) \odot m_2(X_{kj}) \Big] + b

    :math:`m_1` and :math:`m_2` have two dense layers, each with a ReLU. The output adds up a linear
    map of each block's maxima on and off the diagonal. The paper classifies graphs; for a node the
    maxima are those of its row, and a pair is read as it is.

    Nothing is normalised, so values grow quickly with depth and with the number of nodes.
    :class:`KroneckerGNN` has the same product and is easier to train.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
            Only ``x`` marks the diagonal for the blocks, so prefer a constant one to none.
        hidden_channels: Channels of every block.
        num_layers: How many blocks.
        out_channels: Channels of the output; by default ``hidden_channels``.
        level: As in :class:`UniversalGNN`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.

    >>> model = PPGN(4, 16, 3, 2, level="graph")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    _body = ("blocks",)

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        level: str = "node",
        edge_dim: int | None = None,
    ) -> None:
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, level, edge_dim)
        widths = [self._dense_channels, *[hidden_channels] * (num_layers - 1)]
        self.blocks = ModuleList(_Block(width, hidden_channels) for width in widths)
        self.heads = ModuleList(
            glorot_linear(self._read_channels, self.out_channels) for _ in widths
        )

    def _rows(self, inputs: SparseBatch) -> Tensor:
        pairs, outputs = densify(inputs), []
        for block, head in zip(self.blocks, self.heads, strict=True):
            pairs = block(pairs)
            outputs.append(head(self._read_pairs(pairs.values, inputs.edges)))
        return inputs.graphs.spread(sum(outputs[1:], outputs[0]), self._out_order)

    def _pairs(self, inputs: SparseBatch) -> Tensor:
        return Sequential(*self.blocks)(densify(inputs)).values

    @property
    def _first(self) -> "_Block":
        return cast(_Block, self.blocks[0])

    @property
    def _dtype(self) -> torch.dtype:
        return self._first.skip.bias.dtype

    def _price_head(self, pricer: Pricer, rows: int) -> Usage:
        read, out = (pricer.bytes(rows * c) for c in (self._read_channels, self.out_channels))
        work = self.num_layers * rows * (self._read_channels + self.out_channels)
        saved = 0 if self.level == "pair" else self.num_layers * read
        sums = Usage(held=(self.num_layers - 1) * out, scratch=min(self.num_layers, 3) * out)
        return pricer.step(2 * read, saved, 2 * read, work) + sums

    def _price_body(self, pricer: Pricer) -> Usage:
        width = self.hidden_channels
        state = pricer.narrow(pricer.size(2, width))
        clique = price_clique(pricer, 3, width, self._first.skip.bias)

        def block(in_channels: int) -> Usage:
            joined = pricer.narrow(pricer.size(2, in_channels + width))
            dense = pricer.step(4 * state + joined, 5 * state + joined, state + joined)
            work = Usage(work=4 * pricer.census.rows(2) * width)
            product = clique.beside(joined if pricer.grad else 2 * state)
            return dense + work + product + self._price_maxima(pricer)

        first = self._price_dense(pricer, lambda _: block(self._dense_channels))
        first += Usage(work=2 * pricer.census.rows(2) * self._dense_channels)
        if self.num_layers == 1:
            return first
        return first + block(width).beside(0 if pricer.grad else state).times(self.num_layers - 1)

    def _materialize_dense(self, channels: int) -> int:
        return self._first.materialize(channels)

    def _first_weight(self) -> str:
        return "blocks.0.factors.0.0.weight"


class _Block(torch.nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.factors = ModuleList(
            Sequential(
                glorot_linear(in_channels, width), ReLU(), glorot_linear(width, width), ReLU()
            )
            for _ in range(2)
        )
        self.skip = glorot_linear(LAZY if in_channels == LAZY else in_channels + width, width)

    def forward(self, pairs: GraphTensor) -> GraphTensor:
        factors = [mlp(pairs.values) for mlp in self.factors]
        product = clique_product(pairs._graphs.layout, clique_sides(3), factors)
        both = torch.cat([pairs.values, product.to(pairs.values.dtype)], dim=1)
        return pairs.with_values(self.skip(both))

    def materialize(self, in_channels: int) -> int:
        for mlp in self.factors:
            materialize_linear(cast(Sequential, mlp)[0], in_channels, self.skip.bias)
        materialize_linear(self.skip, in_channels + self.skip.out_channels, self.skip.bias)
        return self.skip.in_channels - self.skip.out_channels
