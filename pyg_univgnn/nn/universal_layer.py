"""Equation (1) of Keriven and Peyré."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import ModuleDict, Parameter

from pyg_univgnn.algebra.basis import Basis
from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.algebra.plan import plan_hidden
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.hidden import pool_terms, price_hidden
from pyg_univgnn.nn.activation import describe_activation, resolve_activation
from pyg_univgnn.nn.linear import EquivariantLinear, Pooled
from pyg_univgnn.nn.tensor_layer import TensorLayer
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor


class UniversalLayer(TensorLayer):
    r"""The one-hidden-layer network of `"Universal Invariant and Equivariant Graph Neural
    Networks" <https://arxiv.org/abs/1905.04943>`_, equation (1).

    .. math::
        f(G) = \sum_s H_s[\rho(F_s[G] + B_s)] + b

    A hidden tensor of higher order than both input and output is streamed in tiles, not stored.

    Args:
        in_channels: Channels of the input, or -1 to take them from the first one.
        hidden_channels: Hidden channels, or one count for each of several orders.
        out_channels: Channels of the output.
        in_order: Order of the input.
        order: Order of the hidden channels, or a sequence of distinct orders.
        out_order: 0 for graph outputs, 1 for node outputs, 2 for pairs, and so on.
        act: :math:`\rho`: a name that PyG resolves, ``"cos"``, or a callable. It must be
            pointwise, deterministic and without parameters.
        aggr: As in :class:`EquivariantLinear`.
        basis: As in :class:`EquivariantLinear`.

    Attributes:
        lift: :math:`F` and :math:`B`, by order: ``lift["3"]``.
        project: :math:`H`, by order.
        bias: :math:`b`, ``[Bell(out_order), out_channels]``.

    >>> graphs = GraphTensor.from_list([torch.randn(3, 3, 4), torch.randn(5, 5, 4)])
    >>> UniversalLayer(4, 16, 2, order=3)(graphs).values.shape
    torch.Size([2, 2])
    """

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
        super().__init__()
        self.hidden_channels, self.out_channels = hidden_channels, out_channels
        self.in_order, self.order, self.out_order = in_order, order, out_order
        self.act, self.aggr = resolve_activation(act), aggr
        self.lift, self.project = ModuleDict(), ModuleDict()
        self._plans = {}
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
            self._plans[str(k)] = plan_hidden(in_order, k, out_order)
        self.bias = Parameter(torch.zeros(len(Basis(0, out_order)), out_channels))

    @property
    def in_channels(self) -> int:
        return _maps(self.lift)[0].in_channels

    def reset_parameters(self) -> None:
        for linear in (*_maps(self.lift), *_maps(self.project)):
            linear.reset_parameters()
        torch.nn.init.zeros_(self.bias)

    @uncompiled
    def forward(self, x: GraphTensor) -> GraphTensor:
        for lift in _maps(self.lift):
            lift._check_shape(x)
        x, graphs = self._admit(x), x._graphs
        total: list[Tensor] = []
        for key, plan in self._plans.items():
            terms = self.lift[key](x, _as_terms=True)
            forms = pool_terms(plan, x._graphs.layout, self.act, terms, self.aggr)
            pooled = Pooled(forms, x._graphs, bias=None if total else self.bias)
            total.append(self.project[key](pooled).values)
        return GraphTensor(self.out_order, sum(total[1:], total[0]), graphs)

    def extra_repr(self) -> str:
        return describe_activation(self.act)

    def _hidden_at_nodes(self, x: GraphTensor) -> Tensor:
        """For each packed node, what a projection to order 1 would read of its hidden entries."""
        layout, states = x._graphs.layout, []
        for key, lift in self.lift.items():
            plan, terms = plan_hidden(self.in_order, int(key), 1), lift(x, _as_terms=True)
            forms = pool_terms(plan, layout, self.act, terms, self.aggr)
            states.append(forms[1] if plan.order else forms[0][layout.graph(1)])
        return torch.cat(states, dim=1).to(x.values.dtype)

    def _name(self) -> str:
        channels = f"{self.in_channels}, {self.hidden_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, order={self.order})"

    def _materialize(self, in_channels: int) -> None:
        for lift in _maps(self.lift):
            lift._materialize(in_channels)

    @property
    def _dtype(self) -> torch.dtype:
        return self.bias.dtype

    def _price(self, pricer: Pricer) -> Usage:
        total = Usage()
        maps = zip(self._plans.values(), _maps(self.lift), _maps(self.project), strict=True)
        for plan, lift, project in maps:
            width = lift.out_channels
            total += pricer.lift(lift._plan, lift.in_channels, width, plan.in_rank)
            total += price_hidden(pricer, plan, self.act, self.aggr, width, self.bias)
            total += pricer.project(project._plan, width, project.out_channels)
        rows = pricer.census.output_rows(self.out_order) if len(self._plans) > 1 else 0
        return total.beside(pricer.bytes(len(self._plans) * rows * self.out_channels))


def _maps(by_order: ModuleDict) -> list[EquivariantLinear]:
    return cast(list[EquivariantLinear], list(by_order.values()))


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
