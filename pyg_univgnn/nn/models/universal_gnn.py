"""The paper's network, on PyG's arguments."""

from collections.abc import Mapping, Sequence
from typing import Final

import torch
from torch import Tensor
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.cost import Census, Cost, Pricer
from pyg_univgnn.algebra.options import LAZY, check_choice
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.nn.models.levels import LEVEL_ORDERS, read_level
from pyg_univgnn.nn.pyg_module import PyGModule
from pyg_univgnn.nn.universal_layer import UniversalLayer
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor, densify


class UniversalGNN(PyGModule):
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

    >>> model = UniversalGNN(4, 16, 2, order=3, level="edge")
    >>> model(torch.randn(4, 4), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
    torch.Size([3, 2])
    """

    supports_edge_weight: Final[bool] = True
    supports_edge_attr: Final[bool] = True

    def __init__(
        self,
        in_channels: int,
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
        super().__init__(in_channels, edge_dim)
        self.hidden_channels, self.out_channels, self.order = hidden_channels, out_channels, order
        self.level = check_choice("level", level, LEVEL_ORDERS)
        is_lazy = LAZY in (self.in_channels, self.edge_dim)
        self.layer = UniversalLayer(
            LAZY if is_lazy else 1 + (self.edge_dim or 0) + self.in_channels,
            hidden_channels,
            out_channels,
            order=order,
            out_order=LEVEL_ORDERS[level],
            act=act,
            aggr=aggr,
            basis=basis,
        )

    def reset_parameters(self) -> None:
        self.layer.reset_parameters()

    @uncompiled
    def forward(
        self,
        x: Tensor | None,
        edge_index: Adj,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor | GraphTensor:
        inputs = self._read(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        return read_level(self.level, self.layer(densify(inputs)), inputs.edges)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.hidden_channels}, "
            f"{self.out_channels}, order={self.order}, level={self.level!r})"
        )

    @property
    def _dtype(self) -> torch.dtype:
        return self.layer.bias.dtype

    def _price(self, census: Census) -> Cost:
        tables = Pricer(census, self._dtype.itemsize).tensor(2, 0)  # The layer counts the values.
        return tables + self.layer._price(census)

    def _materialize(self, in_channels: int | None, edge_dim: int | None) -> None:
        in_channels = in_channels if self.in_channels == LAZY else self.in_channels
        edge_dim = edge_dim if self.edge_dim == LAZY else self.edge_dim or 0
        if in_channels is None or edge_dim is None:
            return
        self.layer._materialize(1 + edge_dim + in_channels)
        if self.layer.in_channels != 1 + edge_dim + in_channels:
            raise ValueError(
                f"x and edge_attr have {in_channels} and {edge_dim} channels, but the loaded "
                f"weights are for {self.layer.in_channels - 1} in all"
            )
        self.in_channels = in_channels
        self.edge_dim = None if self.edge_dim is None else edge_dim

    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        """The weights show only the sum of the two. If both are lazy, the first call splits it."""
        shape = shapes.get(f"layer.lift.{next(iter(self.layer.lift))}.weight")
        given = [width or 0 for width in (self.in_channels, self.edge_dim) if width != LAZY]
        if not shape or not given:
            return None, None
        rest = max(shape[1] - 1 - given[0], 0)
        return rest, rest
