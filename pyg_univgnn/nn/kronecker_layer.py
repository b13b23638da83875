"""Equation (3) of Keriven and Peyré."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch.nn import ModuleList, Parameter

from pyg_univgnn.algebra.basis import MAX_POSITIONS, Basis
from pyg_univgnn.algebra.contraction import plan_product
from pyg_univgnn.algebra.options import check_choice, check_count
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.clique import price_clique
from pyg_univgnn.kernels.contract import pool_product
from pyg_univgnn.kernels.mix import mix
from pyg_univgnn.nn.activation import describe_activation, resolve_activation
from pyg_univgnn.nn.linear import EquivariantLinear, Pooled
from pyg_univgnn.nn.tensor_layer import TensorLayer
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor


class KroneckerLayer(TensorLayer):
    r"""The Kronecker network of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_, equation (3).

    .. math::
        f(G) = \sum_s H_s[\rho(F_{s1}[G] + B_{s1}) \otimes \dots \otimes
        \rho(F_{sT}[G] + B_{sT})] + b

    The outer product is taken within each hidden channel s, and has order ``sum(orders)``. H is the
    complete basis on it. Each of its operators is computed as a contraction of the factors, such as
    their matrix product, so the outer product is not formed unless the output is as large.

    Args:
        in_channels: Channels of the input, or -1 to take them from the first one.
        hidden_channels: Channels of every factor.
        out_channels: Channels of the output.
        in_order: Order of the input.
        orders: Order of each factor. With ``out_order``, they may add up to at most 10.
        out_order: 0 for graph outputs, 1 for node outputs, 2 for pairs, and so on.
        act: As in :class:`UniversalLayer`.
        aggr: ``"mean"`` or ``"sum"``, as in :class:`EquivariantLinear`.

    Attributes:
        lift: :math:`F` and :math:`B` of each factor: ``lift[0]``.
        project: :math:`H`, whose input positions are those of the factors in turn.
        bias: :math:`b`, ``[Bell(out_order), out_channels]``.

    >>> graphs = GraphTensor.from_list([torch.randn(3, 3, 4), torch.randn(5, 5, 4)])
    >>> KroneckerLayer(4, 16, 2, orders=(2, 2), out_order=1)(graphs).values.shape
    torch.Size([8, 2])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        *,
        in_order: int = 2,
        orders: Sequence[int] = (2, 2),
        out_order: int = 0,
        act: str | Activation = "sigmoid",
        aggr: str = "mean",
    ) -> None:
        super().__init__()
        self.hidden_channels = check_count("hidden_channels", hidden_channels, 1)
        self.out_channels, self.in_order = out_channels, in_order
        self.out_order = check_count("out_order", out_order)
        self.orders = _check_orders(orders, self.out_order)
        self.act, self.aggr = resolve_activation(act), check_choice("aggr", aggr, ("mean", "sum"))
        self.lift = ModuleList(
            EquivariantLinear(
                in_channels, hidden_channels, in_order=in_order, out_order=k, aggr=aggr
            )
            for k in self.orders
        )
        self.project = EquivariantLinear(
            hidden_channels,
            out_channels,
            in_order=sum(self.orders),
            out_order=out_order,
            aggr=aggr,
            bias=False,
        )
        self.bias = Parameter(torch.zeros(len(Basis(0, out_order)), out_channels))
        self._plan = plan_product(self.orders, self.out_order)

    @property
    def in_channels(self) -> int:
        return self._lifts[0].in_channels

    def reset_parameters(self) -> None:
        for linear in (*self._lifts, self.project):
            linear.reset_parameters()
        torch.nn.init.zeros_(self.bias)

    @uncompiled
    def forward(self, x: GraphTensor) -> GraphTensor:
        for lift in self._lifts:
            lift._check_shape(x)
        x, graphs = self._admit(x), x._graphs
        layout = x._graphs.layout
        factors = [
            self.act(mix(lift._plan.broadcast, layout, lift(x, _as_terms=True), lift.out_order))
            for lift in self._lifts
        ]
        forms = pool_product(self._plan, layout, factors, self.aggr == "mean")
        return replace(self.project(Pooled(forms, x._graphs, self.bias)), _graphs=graphs)

    def extra_repr(self) -> str:
        return describe_activation(self.act)

    @property
    def _lifts(self) -> list[EquivariantLinear]:
        return cast(list[EquivariantLinear], list(self.lift))

    def _name(self) -> str:
        channels = f"{self.in_channels}, {self.hidden_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, orders={self.orders})"

    @property
    def _dtype(self) -> torch.dtype:
        return self.bias.dtype

    def _price(self, pricer: Pricer) -> Usage:
        width, total = self.hidden_channels, Usage()
        for lift in self._lifts:
            size = pricer.size(lift.out_order, width)
            total += lift._price(pricer) + Usage(held=size, scratch=size)
        total += pricer.product(self._plan, width)
        if any(step.is_triangle for step in self._plan.steps):
            total = total.beside(
                price_clique(replace(pricer, grad=False), 3, width, self.bias).scratch
            )
        return total + pricer.project(self.project._plan, width, self.out_channels)


def _check_orders(orders: Sequence[int], out_order: int) -> tuple[int, ...]:
    if not isinstance(orders, Iterable):
        raise TypeError(f"orders is {orders!r}, expected one order for each factor, such as (2, 2)")
    checked = tuple(check_count("an order in orders", k) for k in orders)
    if not checked:
        raise ValueError("orders is empty, expected one order for each factor, such as (2, 2)")
    if (total := sum(checked) + out_order) > MAX_POSITIONS:
        raise ValueError(
            f"orders {checked} and out_order {out_order} add up to {total}, which gives H "
            f"Bell({total}) operators; lower them, to a sum of at most {MAX_POSITIONS}"
        )
    return checked
