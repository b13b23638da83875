"""The provably powerful graph network of Maron, Ben-Hamu, Serviansky and Lipman."""

from types import EllipsisType

from torch import Tensor
from torch.nn import Module, ModuleList, ReLU, Sequential, init
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj

from pyg_univgnn import Footprint, GraphTensor, cat, einsum, max_readout
from pyg_univgnn.nn.base import PyGModule


class PPGN(PyGModule):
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
            Or a module with ``out_channels``, such as :class:`Categories`, to apply to ``x`` first.
            Only ``x`` marks the diagonal for the blocks, so prefer a constant one to none.
        hidden_channels: Channels of every block.
        num_layers: How many blocks.
        out_channels: Channels of the output; by default ``hidden_channels``.
        level: As in :class:`UniversalGNN`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 or a module as above.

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

    _whole_options = ("level",)

    def __init__(
        self,
        in_channels: int | tuple[int, int] | Module,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        level: str = "node",
        edge_dim: int | Module | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            edge_dim,
            hidden_channels=hidden_channels,
            num_layers=num_layers,
            out_channels=hidden_channels if out_channels is None else out_channels,
        )
        self.level = self._check_choice("level", level, ("graph", "node", "edge", "pair"))
        widths = [self._dense_channels, *[hidden_channels] * (num_layers - 1)]
        self.blocks = ModuleList(_Block(width, hidden_channels) for width in widths)
        pooled = hidden_channels if self._out_order == 2 else 2 * hidden_channels
        self.heads = ModuleList(_dense(pooled, self.out_channels) for _ in widths)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor] | None,
        edge_index: Adj,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | EllipsisType | None = ...,
        batch_size: int | None = None,
    ) -> Tensor | GraphTensor:
        """Take the arguments of PyG's ``GIN``. Pass ``batch``, which may be None for one graph."""
        graph = self._read(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        pairs, outputs = graph.to_tensor(), []
        for block, head in zip(self.blocks, self.heads, strict=True):
            pairs = block(pairs)
            if self._out_order == 2:
                outputs.append(head(self._pair_rows(graph, pairs)))
            else:
                outputs.append(head(max_readout(pairs, self._out_order).values))
        total = sum(outputs[1:], outputs[0])
        return self._output(graph, total, lambda: max_readout(pairs, 1).values)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width = self.hidden_channels
        block = Footprint(2, saved=7 * width, scratch=5 * width + 24, work=4 * width)
        block += Footprint(3, work=width)
        block += self._head_footprint(width if self._out_order == 2 else 2 * width)
        return Footprint(2, held=2 * self._dense_channels) + len(self.blocks) * block

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        extras = {"factors.0.0": 1, "factors.1.0": 1, "skip": 1 + self.hidden_channels}
        return {f"blocks.0.{name}": (n, ("in_channels", "edge_dim")) for name, n in extras.items()}


class _Block(Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.factors = ModuleList(
            Sequential(_dense(in_channels, width), ReLU(), _dense(width, width), ReLU())
            for _ in range(2)
        )
        self.skip = _dense(-1 if in_channels == -1 else in_channels + width, width)

    def forward(self, pairs: GraphTensor) -> GraphTensor:
        a, b = (pairs.apply(mlp) for mlp in self.factors)
        return cat([pairs, einsum("ik,kj->ij", a, b).to(pairs.dtype)]).apply(self.skip)


def _dense(in_channels: int, out_channels: int) -> Linear:
    """Return a dense layer, drawn as in the authors' code."""
    layer = Linear(in_channels, out_channels, weight_initializer="glorot", bias_initializer="zeros")
    init.zeros_(layer.bias)  # PyG leaves a lazy layer's bias unset if only its weight is loaded.
    return layer
