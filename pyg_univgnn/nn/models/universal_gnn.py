"""The paper's network, on PyG's arguments."""

from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor

from pyg_univgnn.algebra.options import check_choice, check_count
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.nn.models.levels import LEVEL_ORDERS, read_level
from pyg_univgnn.nn.universal_layer import UniversalLayer
from pyg_univgnn.packed.arguments import check_pyg, check_widths
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor, densify


class UniversalGNN(torch.nn.Module):
    """The network of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_: ``GraphTensor.from_pyg``, then one ``UniversalLayer``.

    Args:
        in_channels: Channels of ``x``; 0 if there are none.
        hidden_channels: Hidden channels, or one count for each of several orders.
        out_channels: Channels of the output.
        order: Order of the hidden channels, or a sequence of distinct orders.
        level: ``"graph"`` returns ``[B, out_channels]``, ``"node"`` ``[N, out_channels]``,
            ``"edge"`` a row for each column of ``edge_index``, and ``"pair"`` an order-2
            ``GraphTensor``.
        edge_dim: Channels of ``edge_attr``, if there is one.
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
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.hidden_channels, self.out_channels, self.order = hidden_channels, out_channels, order
        self.level = check_choice("level", level, LEVEL_ORDERS)
        self.edge_dim = None if edge_dim is None else check_count("edge_dim", edge_dim)
        self.layer = UniversalLayer(
            1 + (self.edge_dim or 0) + self.in_channels,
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
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor | GraphTensor:
        dtype = self.layer.bias.dtype
        inputs = check_pyg(x, edge_index, edge_weight, edge_attr, batch, batch_size, dtype=dtype)
        check_widths(inputs, self.in_channels, self.edge_dim)
        return read_level(self.level, self.layer(densify(inputs)), inputs.edges)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.hidden_channels}, "
            f"{self.out_channels}, order={self.order}, level={self.level!r})"
        )
