"""The invariant graph network of Maron, Ben-Hamu, Shamir and Lipman."""

from collections.abc import Sequence
from itertools import pairwise
from types import EllipsisType

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, ReLU, Sequential
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj

from pyg_univgnn import Footprint, GraphTensor, max_readout
from pyg_univgnn.nn import EquivariantLinear
from pyg_univgnn.nn.base import PyGModule


class IGN(PyGModule):
    """The network of order 2 from `"Invariant and Equivariant Graph Networks"
    <https://arxiv.org/abs/1812.09902>`_. It separates no more graphs than message passing.

    Each layer is an :class:`EquivariantLinear` with means, and a ReLU. The maxima on and off the
    diagonal then go through an MLP. The paper classifies graphs; for a node the maxima are those
    of its row, and a pair is read as it is.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
            Or a module with ``out_channels``, such as :class:`Categories`, to apply to ``x`` first.
        hidden_channels: Channels of every layer.
        num_layers: How many equivariant layers.
        out_channels: Channels of the output; by default ``hidden_channels``.
        level: As in :class:`UniversalGNN`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 or a module as above.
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
        mlp_channels: Sequence[int] = (512, 256),
    ) -> None:
        super().__init__(
            in_channels,
            edge_dim,
            hidden_channels=hidden_channels,
            num_layers=num_layers,
            out_channels=hidden_channels if out_channels is None else out_channels,
        )
        self.level = self._check_choice("level", level, ("graph", "node", "edge", "pair"))
        if not isinstance(mlp_channels, Sequence):
            raise TypeError(f"mlp_channels is {mlp_channels!r}, expected widths such as (512, 256)")
        self.mlp_channels = tuple(
            self._check_count("a width in mlp_channels", width, 1) for width in mlp_channels
        )
        widths = [self._dense_channels, *[hidden_channels] * (num_layers - 1)]
        self.layers = ModuleList(EquivariantLinear(width, hidden_channels) for width in widths)
        pooled = hidden_channels if self._out_order == 2 else 2 * hidden_channels
        self.head = Sequential()
        for shape in pairwise([pooled, *self.mlp_channels, self.out_channels]):
            linear = Linear(*shape, weight_initializer="glorot", bias_initializer="zeros")
            self.head.extend([linear, ReLU()])
        del self.head[-1]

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
        pairs = graph.to_tensor()
        for layer in self.layers:
            pairs = layer(pairs).apply(torch.relu)
        if self._out_order == 2:
            rows = self._pair_rows(graph, pairs)
        else:
            rows = max_readout(pairs, self._out_order).values
        return self._output(graph, self.head(rows), lambda: max_readout(pairs, 1).values)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width, depth, first = self.hidden_channels, len(self.layers), self._dense_channels
        pairs = Footprint(2, held=2 * first + 16, saved=3 * depth * width, scratch=3 * width)
        nodes = Footprint(1, saved=4 * depth * width, scratch=10 * (width + first))
        work = Footprint(2, work=3 * depth * width + first) + Footprint(1, work=4 * (width + first))
        return pairs + nodes + work + self._head_footprint(*self.mlp_channels)

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {"layers.0": (1, ("in_channels", "edge_dim"))}
