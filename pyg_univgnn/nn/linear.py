"""The general permutation-equivariant linear layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import UninitializedParameter, is_lazy

from pyg_univgnn.algebra.basis import Basis
from pyg_univgnn.algebra.cost import Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.options import LAZY, check_channels, check_count
from pyg_univgnn.algebra.plan import plan_linear
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.extremes import EXTREMES, pool_extremes
from pyg_univgnn.kernels.mix import Term, mix, product_dtype, split_terms
from pyg_univgnn.kernels.routes import pool_all
from pyg_univgnn.nn.tensor_layer import TensorLayer
from pyg_univgnn.nn.weights import by_stage, check_basis, materialize, to_diagram
from pyg_univgnn.packed.arguments import check_width, refuse_proxy_input
from pyg_univgnn.packed.graphs import Graphs
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor


class Pooled(NamedTuple):
    """An input that was never formed, as one matrix of pooled forms for each rank."""

    forms: Sequence[Tensor]
    graphs: Graphs
    bias: Tensor | None = None
    """Stands in for the bias of a map that has none."""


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
        - **weight:** ``[Bell(in_order + out_order), in_channels, out_channels]``
        - **bias:** ``[Bell(out_order), out_channels]``

    >>> graphs = GraphTensor.from_list([torch.randn(3, 3, 4), torch.randn(5, 5, 4)])
    >>> EquivariantLinear(4, 8, out_order=1)(graphs)
    GraphTensor(order=1, graphs=2, nodes=8, channels=8)
    """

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

        self._plan = plan_linear(Basis(self.in_order, self.out_order))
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

    @overload
    def forward(self, x: GraphTensor | Pooled) -> GraphTensor: ...

    @overload
    def forward(self, x: GraphTensor, *, _as_terms: Literal[True]) -> list[Term]: ...

    @uncompiled
    def forward(self, x: GraphTensor | Pooled, _as_terms: bool = False) -> GraphTensor | list[Term]:
        # Layers that leave the tensor between two maps unformed take the first map's output as
        # the terms that add up to it, and hand the second its input pooled. They come through
        # here so that hooks run, such as those of pruning and spectral normalisation.
        if isinstance(x, Pooled):
            (forms, graphs, bias), callers = x, x.graphs
        else:
            self._check_shape(x)
            forms, graphs, bias = self._pool(x if _as_terms else self._admit(x))
            callers = x._graphs
        weight = to_diagram(self.weight, self.in_order + self.out_order, self.basis)
        weight = by_stage(weight, self.in_order, self.out_order)
        bias = self.bias if bias is None else bias
        bias = None if bias is None else to_diagram(bias, self.out_order, self.basis)
        terms = split_terms(self._plan, forms, weight, bias, self.aggr == "sum")
        if _as_terms:
            return terms
        packed = mix(self._plan.broadcast, graphs.layout, terms, self.out_order)
        out = GraphTensor._from_packed(self.out_order, packed.to(product_dtype(weight)), graphs)
        return GraphTensor(self.out_order, out.values, callers)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, in_order={self.in_order}, "
            f"out_order={self.out_order}, aggr={self.aggr!r}, basis={self.basis!r}"
        )

    @property
    def _dtype(self) -> torch.dtype:
        return self.weight.dtype

    def _price(self, pricer: Pricer) -> Usage:
        total = pricer.linear(self._plan, self.in_channels, self.out_channels)
        if self.aggr not in EXTREMES:
            return total
        # A minimum is the maximum of a negated copy. A gradient marks the winners, and spreads.
        whole = pricer.size(self.in_order, self.in_channels)
        negated = whole * (self.aggr == "min")
        copy = whole * (self.out_order >= self.in_order)
        pooling = replace(pricer, grad=pricer.grad and pricer.input_grad)
        extremes = pooling.step(negated + 2 * copy, negated, 4 * whole)
        return total.beside(0 if pooling.grad else copy) + extremes

    def _weight_shape(self, in_channels: int) -> tuple[int, int, int]:
        count = len(self._plan.fan_in)
        entries = count * in_channels * self.out_channels
        check_cost(
            Cost(2 * 4 * entries, entries),  # In float32, with its gradient.
            f"a weight of {count} operators from {in_channels} to {self.out_channels} channels",
        )
        return count, in_channels, self.out_channels

    @torch.no_grad()
    def _draw_weight(self) -> None:
        fan_in = torch.tensor(self._plan.fan_in, device=self.weight.device) * self.in_channels
        self.weight.normal_().mul_(fan_in.rsqrt().view(-1, 1, 1))

    def _materialize(self, in_channels: int) -> None:
        if self.in_channels == LAZY:
            materialize(self.weight, self._weight_shape(in_channels), self.weight)
            self.in_channels = in_channels
            self._draw_weight()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A lazy weight cannot be detached.
        super()._save_to_state_dict(destination, prefix, keep_vars or self.in_channels == LAZY)

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        saved = state_dict.get(f"{prefix}weight")
        if saved is not None and not is_lazy(saved) and saved.dim() == 3:
            self._materialize(saved.size(1))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _pool(self, x: GraphTensor) -> Pooled:
        dtype = self.weight.dtype
        if x.values.dtype != dtype and not torch.is_autocast_enabled(x.values.device.type):
            raise TypeError(f"x has dtype {x.values.dtype}, expected {dtype}; pass x.to({dtype})")
        route, layout = self._plan.pool, x._graphs.layout
        if self.aggr in EXTREMES:
            return Pooled(pool_extremes(route, layout, x._packed(), self.aggr), x._graphs)
        return Pooled(pool_all(route, layout, x._packed(), x.order, self.aggr == "mean"), x._graphs)

    def _check_shape(self, x: GraphTensor) -> None:
        refuse_proxy_input("x", x)
        if not isinstance(x, GraphTensor):
            raise TypeError(
                f"x is a {type(x).__name__}, expected a GraphTensor; build one with "
                f"GraphTensor.from_pyg, or use UniversalConv, which takes PyG's arguments"
            )
        if x.order != self.in_order:
            raise ValueError(
                f"x has order {x.order}, expected {self.in_order}; "
                f"change x, or build the module with in_order={x.order}"
            )
        if x.values.size(1):
            self._materialize(x.values.size(1))
        check_width("x", x.values, "in_channels", self.in_channels)
