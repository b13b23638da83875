"""Equation (3) of Keriven and Peyré: a projection of the outer product of several lifts."""

from collections.abc import Iterable, Sequence

from torch.nn import ModuleList

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.basis import MAX_POSITIONS
from pyg_univgnn._algebra.options import check_choice, check_count
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._ops.mix import map_footprint, mix
from pyg_univgnn._ops.outer import outer_footprint, pool_outer
from pyg_univgnn.nn.layers._lift import LiftLayer
from pyg_univgnn.nn.layers.linear import EquivariantLinear, Pooled
from pyg_univgnn.tensor import GraphTensor


class KroneckerLayer(LiftLayer):
    r"""The Kronecker network of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_, equation (3).

    .. math::
        f(G) = \sum_s H_s[\rho(F_{s1}[G] + B_{s1}) \otimes \dots \otimes
        \rho(F_{sT}[G] + B_{sT})] + b

    The outer product is taken within each hidden channel s, and has order ``sum(orders)``. H is the
    complete basis on it. Each of its operators is computed as a contraction of the factors, such as
    their matrix product, so the outer product is not formed unless the output is as large. A step's
    time grows with the number of operators: 203 for (2, 2) to 2, and 4,140 for (2, 2, 2) to 2.

    Args:
        in_channels: Channels of the input, or -1 to take them from the first one.
        hidden_channels: Channels of every factor.
        out_channels: Channels of the output.
        in_order: Order of the input.
        orders: Order of each factor. With ``out_order``, they may add up to at most 10.
        out_order: 0 for graph outputs, 1 for node outputs, 2 for pairs, and so on.
        act: As in :class:`UniversalLayer`.
        aggr: ``"mean"`` or ``"sum"``, as in :class:`EquivariantLinear`.

    Shapes:
        - **input:** ``[n, ..., n, in_channels]`` for each graph, of order ``in_order``
        - **output:** ``[n, ..., n, out_channels]``, of order ``out_order``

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
        super().__init__(out_channels, in_order, out_order, act)
        self.hidden_channels = check_count("hidden_channels", hidden_channels, 1)
        self.orders = _check_orders(orders, self.out_order)
        self.aggr = check_choice("aggr", aggr, ("mean", "sum"))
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
        self._add_bias()

    def forward(self, x: GraphTensor) -> GraphTensor:
        admitted = self._admit(x)
        graphs = admitted._graphs
        factors = [
            self.act(mix(Route(k, min(self.in_order, k)), graphs, lift._terms(admitted), k))
            for k, lift in zip(self.orders, self._lifts, strict=True)
        ]
        forms = pool_outer(self.orders, self.out_order, graphs, factors, self.aggr == "mean")
        out = self.project(Pooled(forms, graphs, self.bias))
        return GraphTensor(self.out_order, out.values, x._graphs)

    def _name(self) -> str:
        channels = f"{self.in_channels}, {self.hidden_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, orders={self.orders})"

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, without the gradient of its input."""
        orders, width = (sum(self.orders), self.out_order), self.hidden_channels
        total = map_footprint(orders, (width, self.out_channels), (min(orders), self.out_order))
        for k in set(self.orders):  # The factors of one order share their index tables.
            lift, widths = (self.in_order, k), self.orders.count(k) * width
            total += map_footprint(lift, (self.in_channels, widths), lift) + Footprint(
                k, saved=2 * widths
            )
        return (
            total + outer_footprint(self.orders, self.out_order, width) + self._output_footprint()
        )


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
