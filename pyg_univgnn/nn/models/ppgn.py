"""The provably powerful graph network of Maron, Ben-Hamu, Serviansky and Lipman."""

from typing import cast

from torch import Tensor
from torch.nn import Module, ModuleList, ReLU, Sequential

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.functional.rows import cat, max_readout
from pyg_univgnn.nn._lazy import Reader
from pyg_univgnn.nn._weights import glorot_linear
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.tensor import GraphTensor


class PPGN(StackedModel):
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

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``, ``edge_weight [E]``,
          ``edge_attr [E, edge_dim]``, ``batch [N]``
        - **output:** ``[..., rows, out_channels]``, with B, N or E rows by ``level``; for pairs, a
          ``GraphTensor`` that is ``[n, n, out_channels]`` for each graph

    Attributes:
        blocks: Each has :math:`m_1` and :math:`m_2` as ``factors``, and :math:`W` as ``skip``.
        heads: The linear map of each block's maxima.

    >>> model = PPGN(4, 16, 3, 2, level="graph")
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
    ) -> None:
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, level, edge_dim)
        widths = [self._dense_channels, *[hidden_channels] * (num_layers - 1)]
        self.blocks = ModuleList(_Block(width, hidden_channels) for width in widths)
        self.heads = ModuleList(glorot_linear(*self._head_widths) for _ in widths)

    def _output(self, inputs: SparseBatch) -> Tensor:
        pairs, outputs = self._dense(inputs), []
        for block, head in zip(self.blocks, self.heads, strict=True):
            pairs = block(pairs)
            outputs.append(head(self._at_level(pairs, inputs, max_readout)))
        return sum(outputs[1:], outputs[0])

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return max_readout(Sequential(*self.blocks)(self._dense(inputs)), 1).values

    @property
    def _head_widths(self) -> tuple[int, int]:
        return self.hidden_channels * (1 if self._out_order == 2 else 2), self.out_channels

    @property
    def _like(self) -> Tensor:
        return cast(_Block, self.blocks[0]).skip.bias

    def _readers(self) -> list[Reader]:
        factors = [Reader(f"blocks.0.factors.{place}.0", 1) for place in range(2)]
        return [*factors, Reader("blocks.0.skip", 1 + self.hidden_channels)]

    @property
    def _body(self) -> list[Module]:
        return [self.blocks]

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width = self.hidden_channels
        block = Footprint(2, saved=7 * width, scratch=6 * width) + Footprint(3, work=width)
        block += self._head_footprint(self._head_widths[0])
        return Footprint(2, held=2 * self._dense_channels) + len(self.blocks) * block


class _Block(Module):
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
        a, b = (pairs.apply(mlp) for mlp in self.factors)
        return cat([pairs, einsum("ik,kj->ij", a, b).to(pairs.values.dtype)]).apply(self.skip)
