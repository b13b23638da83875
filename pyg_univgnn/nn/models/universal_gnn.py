"""The paper's network, on PyG's arguments."""

from collections.abc import Sequence

from torch import Tensor

from pyg_univgnn import Footprint
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.nn._lazy import Reader
from pyg_univgnn.nn._saved_options import notes_defaults
from pyg_univgnn.nn.layers.universal_layer import UniversalLayer
from pyg_univgnn.nn.models.model import Model


class UniversalGNN(Model):
    """The network of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_: ``GraphTensor.from_pyg``, then one ``UniversalLayer``.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        hidden_channels: Hidden channels, or one count for each of several orders.
        out_channels: Channels of the output.
        order: Order of the hidden channels, or a sequence of distinct orders.
        level: ``"graph"`` returns ``[B, out_channels]``, ``"node"`` ``[N, out_channels]``,
            ``"edge"`` a row for each column of ``edge_index``, and ``"pair"`` an order-2
            ``GraphTensor``.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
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

    @notes_defaults
    def __init__(
        self,
        in_channels: int | tuple[int, int],
        hidden_channels: int | Sequence[int],
        out_channels: int,
        *,
        order: int | Sequence[int] = 2,
        level: str = "node",
        edge_dim: int | None = None,
        act: str | Activation = "sigmoid",
        aggr: str = "mean",
        basis: str = "diagram",
    ) -> None:
        super().__init__(in_channels, level, edge_dim)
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

    def reset_parameters(self) -> None:
        self.layer.reset_parameters()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.hidden_channels}, "
            f"{self.out_channels}, order={self.order}, level={self.level!r})"
        )

    def _rows(self, inputs: SparseBatch) -> Tensor:
        rows = self.layer(self._dense(inputs)).values
        return rows.index_select(0, inputs.edges.rows()) if self.level == "edge" else rows

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return self.layer._hidden_at_nodes(self._dense(inputs))

    @property
    def _like(self) -> Tensor:
        return self.layer.bias

    def _readers(self) -> list[Reader]:
        return [Reader(f"layer.lift.{order}", 1) for order in self.layer.lift]

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        dense = Footprint(2, held=self._dense_channels, scratch=self._dense_channels)
        return dense + self.layer.footprint() + self._head_footprint()
