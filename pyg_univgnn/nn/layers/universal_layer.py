"""Equation (1) of Keriven and Peyré: a lift to a hidden tensor, an activation and a projection."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import ModuleDict

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._ops.hidden import hidden_footprint, pool_terms
from pyg_univgnn.nn.layers._lift import LiftLayer
from pyg_univgnn.nn.layers.linear import EquivariantLinear, Pooled
from pyg_univgnn.tensor import GraphTensor


class UniversalLayer(LiftLayer):
    r"""The one-hidden-layer network of `"Universal Invariant and Equivariant Graph Neural
    Networks" <https://arxiv.org/abs/1905.04943>`_, equation (1).

    .. math::
        f(G) = \sum_s H_s[\rho(F_s[G] + B_s)] + b

    A hidden tensor of higher order than both input and output is streamed in tiles, not stored.
    Hooks on ``lift`` and ``project`` run, so pruning and ``spectral_norm`` work. The tensor between
    them is formed only if a hook on ``lift`` reads its ``values``, and a hook cannot replace it.

    Args:
        in_channels: Channels of the input, or -1 to take them from the first one.
        hidden_channels: Hidden channels, or one count for each of several orders.
        out_channels: Channels of the output.
        in_order: Order of the input.
        order: Order of the hidden channels, or a sequence of distinct orders.
        out_order: 0 for graph outputs, 1 for node outputs, 2 for pairs, and so on.
        act: :math:`\rho`: a name that PyG resolves, ``"cos"``, or a callable. It must be
            pointwise, deterministic, differentiable and without parameters, as it is recomputed.
        aggr: As in :class:`EquivariantLinear`.
        basis: As in :class:`EquivariantLinear`.

    Shapes:
        - **input:** ``[n, ..., n, in_channels]`` for each graph, of order ``in_order``
        - **output:** ``[n, ..., n, out_channels]``, of order ``out_order``

    Attributes:
        lift: :math:`F` and :math:`B`, by order: ``lift["3"]``.
        project: :math:`H`, by order.
        bias: :math:`b`, ``[Bell(out_order), out_channels]``.

    >>> graphs = GraphTensor.from_list([torch.randn(3, 3, 4), torch.randn(5, 5, 4)])
    >>> UniversalLayer(4, 16, 2, order=3)(graphs).values.shape
    torch.Size([2, 2])
    """

    lift: ModuleDict

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int | Sequence[int],
        out_channels: int,
        *,
        in_order: int = 2,
        order: int | Sequence[int] = 2,
        out_order: int = 0,
        act: str | Activation = "sigmoid",
        aggr: str = "mean",
        basis: str = "diagram",
    ) -> None:
        super().__init__(out_channels, in_order, out_order, act)
        self.hidden_channels, self.order, self.aggr = hidden_channels, order, aggr
        self.lift, self.project = ModuleDict(), ModuleDict()
        for k, width in _widths_by_order(order, hidden_channels).items():
            self.lift[str(k)] = EquivariantLinear(
                in_channels, width, in_order=in_order, out_order=k, aggr=aggr, basis=basis
            )
            self.project[str(k)] = EquivariantLinear(
                width,
                out_channels,
                in_order=k,
                out_order=out_order,
                aggr=aggr,
                basis=basis,
                bias=False,
            )
        self._add_bias()

    def forward(self, x: GraphTensor) -> GraphTensor:
        admitted = self._admit(x)
        total: list[Tensor] = []
        for lift, project in zip(self._lifts, self.project.values(), strict=True):
            forms = self._hidden(lift, admitted, self.out_order)
            pooled = Pooled(forms, admitted._graphs, bias=None if total else self.bias)
            total.append(project(pooled).values)
        return GraphTensor(self.out_order, sum(total[1:], total[0]), x._graphs)

    def _name(self) -> str:
        channels = f"{self.in_channels}, {self.hidden_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, order={self.order})"

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, without the gradient of its input."""
        total = self._output_footprint()
        total += Footprint(self.out_order, held=(len(self.lift) - 1) * self.out_channels)
        for lift in self._lifts:
            orders = self.in_order, lift.out_order, self.out_order
            channels = lift.in_channels, lift.out_channels, self.out_channels
            total += hidden_footprint(orders, channels, self.bias.device)
        return total

    def _hidden(self, lift: EquivariantLinear, x: GraphTensor, out_order: int) -> list[Tensor]:
        """Return the forms of the activated lift that a projection to ``out_order`` reads."""
        orders = self.in_order, lift.out_order, out_order
        return pool_terms(orders, x._graphs, self.act, lift._terms(x), self.aggr)

    def hidden_at_nodes(self, x: GraphTensor) -> Tensor:
        """Return, for each node, what a projection to order 1 would read."""
        levels = (self._hidden(lift, x, 1) for lift in self._lifts)
        # A hidden tensor of order 0 has no forms of rank 1, so each node takes its graph's.
        states = [forms[1] if forms[1:] else forms[0][x._graphs.select(1, ())] for forms in levels]
        return x._graphs.unpack(torch.cat(states, dim=1).to(x.values.dtype), 1)


def _widths_by_order(
    order: int | Sequence[int], hidden_channels: int | Sequence[int]
) -> dict[int, int]:
    orders = list(order) if isinstance(order, Iterable) else [order]
    widths = list(hidden_channels) if isinstance(hidden_channels, Iterable) else [hidden_channels]
    if not orders or len(orders) != len(widths):
        raise ValueError(
            f"order is {order} and hidden_channels is {hidden_channels}, "
            f"expected two integers or two non-empty sequences of one length"
        )
    by_order = {
        check_count("order", k): check_count("hidden_channels", width, 1)
        for k, width in zip(orders, widths, strict=True)
    }
    if len(by_order) != len(orders):
        raise ValueError(f"order is {order}, expected each order once; add up their widths")
    return by_order
