"""The paper's network, on PyG's arguments."""

from collections.abc import Callable, Sequence
from types import EllipsisType

from torch import Tensor
from torch.nn import Module
from torch_geometric.typing import Adj

from pyg_univgnn import Footprint, GraphTensor
from pyg_univgnn.nn import UniversalLayer
from pyg_univgnn.nn.base import PyGModule


class UniversalGNN(PyGModule):
    """The network of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_: ``GraphTensor.from_pyg``, then one ``UniversalLayer``.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
            Or a module with ``out_channels``, such as :class:`Categories`, to apply to ``x`` first.
        hidden_channels: Hidden channels, or one count for each of several orders.
        out_channels: Channels of the output.
        order: Order of the hidden channels, or a sequence of distinct orders.
        level: ``"graph"`` returns ``[B, out_channels]``, ``"node"`` ``[N, out_channels]``,
            ``"edge"`` a row for each column of ``edge_index``, and ``"pair"`` an order-2
            ``GraphTensor``.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 or a module as above.
        act: As in :class:`UniversalLayer`.
        aggr: As in :class:`EquivariantLinear`.
        basis: As in :class:`EquivariantLinear`.

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``, ``edge_weight [E]``,
          ``edge_attr [E, edge_dim]``, ``batch [N]``
        - **output:** ``[..., rows, out_channels]``, with B, N or E rows by ``level``; for pairs, a
          ``GraphTensor`` that is ``[n, n, out_channels]`` for each graph

    Attributes:
        layer: The :class:`UniversalLayer`.

    >>> model = UniversalGNN(4, 16, 2, order=3, level="edge")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([3, 2])
    """

    _whole_options = ("level",)

    def __init__(
        self,
        in_channels: int | tuple[int, int] | Module,
        hidden_channels: int | Sequence[int],
        out_channels: int,
        *,
        order: int | Sequence[int] = 2,
        level: str = "node",
        edge_dim: int | Module | None = None,
        act: str | Callable[[Tensor], Tensor] = "sigmoid",
        aggr: str = "mean",
        basis: str = "diagram",
    ) -> None:
        super().__init__(in_channels, edge_dim)
        self.level = self._check_choice("level", level, ("graph", "node", "edge", "pair"))
        self.hidden_channels, self.order = hidden_channels, order
        self.layer = UniversalLayer(
            self._dense_channels,
            hidden_channels,
            out_channels,
            order=order,
            out_order=self._out_order,
            act=act,
            aggr=aggr,
            basis=basis,
        )
        self.out_channels = self.layer.out_channels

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
        out = self.layer(graph.to_tensor())
        rows = graph.at_edges(out) if self.level == "edge" else out.values
        return self._output(graph, rows, lambda: self.layer.hidden_at_nodes(graph.to_tensor()))

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        dense = Footprint(2, held=self._dense_channels, scratch=self._dense_channels)
        return dense + self.layer.footprint() + self._head_footprint()

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {f"layer.lift.{k}": (1, ("in_channels", "edge_dim")) for k in self.layer.lift}
