"""The general permutation-equivariant linear layer.

It pools its input to small forms, mixes their channels, and broadcasts them to its output. A layer
with a hidden tensor uses only half of those steps, through :class:`Unformed` and :class:`Pooled`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import UninitializedParameter, is_lazy

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._algebra.options import LAZY, check_channels, check_count
from pyg_univgnn._algebra.plan import plan_linear
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._batch.arguments import refuse_proxy_input
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._ops.maxima import EXTREMES, pool_extremes
from pyg_univgnn._ops.mix import Term, map_footprint, mix, product_dtype, split_terms
from pyg_univgnn._ops.routes import pool_all
from pyg_univgnn._ops.weights import by_stage, to_diagram
from pyg_univgnn.nn._weights import check_basis, materialize
from pyg_univgnn.nn.layers._base import TensorLayer
from pyg_univgnn.tensor import GraphTensor


class Pooled(NamedTuple):
    """An input that was never formed, as one matrix of pooled forms for each rank."""

    forms: Sequence[Tensor]
    graphs: Graphs
    bias: Tensor | None = None
    """A bias that the map adds in place of its own."""


class Unformed(GraphTensor):
    """An output that is still the ``terms`` that add up to it. Reading ``values`` forms it."""

    terms: list[Term]
    _route: Route

    def __init__(self, route: Route, terms: list[Term], graphs: Graphs) -> None:
        self.order, self._route, self.terms = route.order, route, terms
        self._graphs, self._support = graphs, None

    @property
    def _rows(self) -> Tensor:  # type: ignore[override]
        packed = mix(self._route, self._graphs, self.terms, self.order)
        return GraphTensor._from_packed(self.order, packed, self._graphs).values


class EquivariantLinear(TensorLayer):
    r"""Every permutation-equivariant affine map from one tensor order to another.

    .. math::
        Y = \sum_p L_p[X] \, W_p + \sum_q B_q \, b_q

    :math:`L_p` runs over ``Basis(in_order, out_order)`` and :math:`B_q` over
    ``Basis(0, out_order)``, from `"Invariant and Equivariant Graph Networks"
    <https://arxiv.org/abs/1812.09902>`_.

    Args:
        in_channels: Channels of the input, or -1 to take them from the first one.
        out_channels: Channels of the output.
        in_order: Order of the input.
        out_order: Order of the output.
        aggr: ``"mean"`` divides by the graph's size once for each summed index; ``"sum"`` does not.
            ``"max"`` and ``"min"`` take the place of each sum: equivariant still, linear no longer.
        basis: ``"diagram"``, or ``"orbit"``, in which different letters of an operator are
            different nodes. That one needs ``aggr="sum"``.
        bias: Whether to learn a bias.

    Shapes:
        - **input:** ``[n, ..., n, in_channels]`` for each graph, of order ``in_order``
        - **output:** ``[n, ..., n, out_channels]``, of order ``out_order``
        - **weight:** ``[Bell(in_order + out_order), in_channels, out_channels]``
        - **bias:** ``[Bell(out_order), out_channels]``

    >>> graphs = GraphTensor.from_list([torch.randn(3, 3, 4), torch.randn(5, 5, 4)])
    >>> EquivariantLinear(4, 8, out_order=1)(graphs)
    GraphTensor(order=1, graphs=2, nodes=8, channels=8)
    """

    _options = "aggr", "basis", "in_order", "out_order"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        in_order: int = 2,
        out_order: int = 2,
        aggr: str = "mean",
        basis: str = "diagram",
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_basis(aggr, basis)
        self.in_channels = check_channels("in_channels", in_channels, 1)
        self.out_channels = check_count("out_channels", out_channels, 1)
        self.in_order = check_count("in_order", in_order)
        self.out_order = check_count("out_order", out_order)
        self.aggr, self.basis = aggr, basis

        Basis(self.in_order, self.out_order)  # This refuses orders that are too high.
        self.weight: Tensor = UninitializedParameter()
        if self.in_channels != LAZY:
            self.weight = Parameter(torch.empty(self._weight_shape(self.in_channels)))
        self.bias: Parameter | None
        if bias:
            self.bias = Parameter(torch.empty(len(Basis(0, out_order)), out_channels))
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw weights that keep the output of order one under ``aggr="mean"``; zero the bias."""
        if self.in_channels != LAZY:
            self._draw_weight()
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: GraphTensor | Pooled, _formed: bool = True) -> GraphTensor:
        # A layer with a hidden tensor takes its first map's output unformed, and hands the second
        # its input pooled. Both come through here so that hooks run, such as those of pruning.
        if isinstance(x, Pooled):
            (forms, graphs, bias), callers_graphs = x, x.graphs
        else:
            refuse_proxy_input("x", x)
            (forms, graphs, bias), callers_graphs = (
                self._pool(self._admit(x) if _formed else x),
                x._graphs,
            )
        orders = self.in_order, self.out_order
        weight = by_stage(to_diagram(self.weight, sum(orders), self.basis), *orders)
        bias = self.bias if bias is None else bias
        bias = None if bias is None else to_diagram(bias, self.out_order, self.basis)
        terms = split_terms(orders, forms, weight, bias, self.aggr == "sum")
        route = Route(self.out_order, min(orders))
        if not _formed:
            return Unformed(route, terms, graphs)
        packed = mix(route, graphs, terms, self.out_order).to(product_dtype(weight))
        values = GraphTensor._from_packed(self.out_order, packed, graphs).values
        return GraphTensor(self.out_order, values, callers_graphs)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, without the gradient of its input."""
        orders, width = (self.in_order, self.out_order), self.in_channels
        total = map_footprint(orders, (width, self.out_channels), orders)
        if self.aggr == "min":  # That is the maximum of a negated copy.
            total += Footprint(self.in_order, held=width)
        return total + self._output_footprint()

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, in_order={self.in_order}, "
            f"out_order={self.out_order}, aggr={self.aggr!r}, basis={self.basis!r}"
        )

    @property
    def _like(self) -> Tensor:
        return self.weight

    def _terms(self, x: GraphTensor) -> list[Term]:
        """Return the unformed output, for an ``x`` that the caller has already admitted."""
        out = self(x, _formed=False)
        if not isinstance(out, Unformed):
            raise TypeError("a hook replaced the output of a lift, whose tensor is never formed")
        return out.terms

    def _weight_shape(self, in_channels: int) -> tuple[int, int, int]:
        """Return the weight's shape, if a weight that large is within the size limit."""
        count = len(Basis(self.in_order, self.out_order))
        entries = count * in_channels * self.out_channels
        check_cost(
            Cost(2 * 4 * entries, entries),  # In float32, with its gradient.
            f"a weight of {count} operators from {in_channels} to {self.out_channels} channels",
        )
        return count, in_channels, self.out_channels

    @torch.no_grad()
    def _draw_weight(self) -> None:
        plan = plan_linear(Basis(self.in_order, self.out_order))
        fan_in = torch.tensor(plan.fan_in, device=self.weight.device) * self.in_channels
        self.weight.normal_().mul_(fan_in.rsqrt().view(-1, 1, 1))

    def _settle(self, in_channels: int) -> None:
        if self.in_channels == LAZY:
            materialize(self.weight, self._weight_shape(in_channels), self.weight)
            self.in_channels = in_channels
            self._draw_weight()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Without keep_vars torch would detach the weight, which a lazy one refuses.
        super()._save_to_state_dict(destination, prefix, keep_vars or self.in_channels == LAZY)

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        saved = state_dict.get(f"{prefix}weight")
        if saved is not None and not is_lazy(saved) and saved.dim() == 3:
            self._settle(saved.size(1))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _pool(self, x: GraphTensor) -> Pooled:
        order, graphs = self.in_order, x._graphs
        route, packed = Route(order, min(order, self.out_order)), graphs.pack(x.values, order)
        if self.aggr in EXTREMES:
            return Pooled(pool_extremes(route, graphs, packed, self.aggr), graphs)
        return Pooled(pool_all(route, graphs, packed, order, self.aggr == "mean"), graphs)
