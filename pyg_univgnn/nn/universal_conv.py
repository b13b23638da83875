"""The layer that takes the place of a PyG convolution."""

from collections.abc import Mapping
from math import sqrt
from typing import cast

import torch
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.basis import Basis
from pyg_univgnn.algebra.options import LAZY, check_count
from pyg_univgnn.algebra.plan import plan_hidden, plan_linear
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.hidden import pool_hidden, price_hidden
from pyg_univgnn.kernels.mix import Term, mix
from pyg_univgnn.kernels.walks import price_walks, sum_over_walks
from pyg_univgnn.nn.activation import resolve_activation
from pyg_univgnn.nn.linear import EquivariantLinear, Pooled
from pyg_univgnn.nn.pyg_module import Features, PyGModule
from pyg_univgnn.nn.weights import materialize
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.pyg_arguments import SparseBatch
from pyg_univgnn.packed.signals import split_signals
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor, densify_edges

OUTPUT_SCALE = 0.25
"""Lets the weights start large, so that an Adam step changes them by less. Many of them add up in
the output, which would otherwise drift faster than a BatchNorm's running statistics can follow.
Saved weights depend on this value."""


class UniversalConv(PyGModule):
    r"""Equation (1) of `"Universal Invariant and Equivariant Graph Neural Networks"
    <https://arxiv.org/abs/1905.04943>`_ with message passing, called like ``GINEConv``.

    .. math::
        Z &= \rho(F[A] + F'[X] + B)

        x'_i &= \frac{1}{4} \Big( H[Z]_i + b + R x_i + \sum_{t=1}^{\max(k-1, 1)} W_t
        \sum_{v_0 \to \dots \to v_t = i} w_{v_0 v_1} \cdots w_{v_{t-1} v_t}
        Z_{v_0 \dots v_0 v_1 \dots v_t} \Big)

    :math:`Z` has order :math:`k`, and :math:`F`, :math:`F'` and :math:`H` are complete
    equivariant maps with means. The last term sums :math:`Z` over the walks that end in node
    :math:`i`: its incoming edges at order 2, and from order 3 on enough to count triangles.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        out_channels: Channels of the output.
        hidden_channels: Channels of :math:`Z`. By default ``out_channels``, but at least 16.
        order: The order :math:`k`. Work grows as :math:`n^k` and memory as :math:`n^2`.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
        act: :math:`\rho`, as in :class:`UniversalLayer`.

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``,
          ``edge_attr [E, edge_dim]``, ``batch [N]``, ``edge_weight [E]``
        - **output:** ``[..., N, out_channels]``

    >>> conv = UniversalConv(4, 8, order=3)
    >>> edge_index, batch = torch.tensor([[0, 1, 3], [1, 2, 4]]), torch.tensor([0, 0, 0, 1, 1])
    >>> conv(torch.randn(5, 4), edge_index, batch=batch).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        hidden_channels: int | None = None,
        *,
        order: int = 2,
        edge_dim: int | None = None,
        act: str | Activation = "relu",
    ) -> None:
        super().__init__(in_channels, edge_dim)
        self.out_channels = check_count("out_channels", out_channels, 1)
        width = max(out_channels, 16) if hidden_channels is None else hidden_channels
        self.hidden_channels = check_count("hidden_channels", width, 1)
        self.order = check_count("order", order, 1)
        self.act = resolve_activation(act)
        self._plan = plan_hidden(2, self.order, 1)
        self._max_steps = max(self.order - 1, 1)

        # Lifting x from order 1 spans the same maps as lifting it from the diagonal of order 2,
        # with no redundant weights and without a dense tensor of its zeros.
        edge_channels = LAZY if edge_dim == LAZY else 1 + (edge_dim or 0)
        self.lift_edges = EquivariantLinear(edge_channels, width, out_order=order)
        self.lift_nodes: EquivariantLinear | None = None
        self.lin_root: Linear | None = None
        if self.in_channels:
            self.lift_nodes = EquivariantLinear(
                self.in_channels, width, in_order=1, out_order=order, bias=False
            )
            self.lin_root = Linear(self.in_channels, out_channels, bias=False)
        self.project = EquivariantLinear(width, out_channels, in_order=order, out_order=1)
        self.lin_walks = Linear(self._max_steps * width, out_channels, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start with the local terms in the lead: they carry a sparse graph's structure."""
        super().reset_parameters()
        self.project.reset_parameters()
        for linear in (self.lin_root, self.lin_walks):
            _draw_local(linear)
        self._reset_lift_nodes()
        self._reset_lift_edges()

    @uncompiled
    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        edge_weight: Tensor | None = None,  # If keyword-only, torch.fx would fail before `_read`.
    ) -> Tensor:
        """Pass ``batch`` whenever there are several graphs: the layer looks beyond the edges.

        With no ``edge_dim``, a floating ``[E]`` in third place is the weight, as in ``GCNConv``.
        """
        inputs = self._read(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        graphs, layout, plan = inputs.graphs, inputs.graphs.layout, self._plan

        pieces = mix(plan.broadcast, layout, self._lift(inputs), plan.in_rank)
        pooled = pool_hidden(plan, layout, self.act, pieces, self.project.aggr)
        out = self.project(Pooled(pooled, graphs)).values

        sums = sum_over_walks(
            plan, inputs.edges, self.act, pieces, inputs.edge_weight, self._max_steps
        )
        # Sums over walks can pass the range of float16 where the output does not.
        with torch.autocast(out.device.type, enabled=False):
            walked = self.lin_walks((OUTPUT_SCALE * graphs.unpack(sums, 1)).to(self._dtype))
        total = walked.add(out, alpha=OUTPUT_SCALE)
        if self.lin_root is not None:
            total = total.add(self.lin_root(inputs.x), alpha=OUTPUT_SCALE)
        return split_signals(total.to(out.dtype), inputs.signals)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, order={self.order})"

    def _lift(self, inputs: SparseBatch) -> list[Term]:
        terms = self.lift_edges(densify_edges(inputs), _as_terms=True)
        if self.lift_nodes is None:
            return terms
        return terms + self.lift_nodes(GraphTensor(1, inputs.x, inputs.graphs), _as_terms=True)

    @property
    def _third_is_weight(self) -> bool:
        return not self.edge_dim

    @property
    def _dtype(self) -> torch.dtype:
        return cast(Tensor, self.project.bias).dtype

    def _price(self, pricer: Pricer) -> Usage:
        plan, width, lift = self._plan, self.hidden_channels, self.lift_edges
        dense, pieces = pricer.size(2, lift.in_channels), self._size_of_pieces(pricer)
        total = pricer.lift(lift._plan, lift.in_channels, width, plan.in_rank).beside(dense)
        if self.lift_nodes is not None:
            total += pricer.lift(self.lift_nodes._plan, self.in_channels, width, 1)
        hidden = price_hidden(pricer, plan, self.act, "mean", width, self.lin_walks.weight)
        # The walks have a gradient of the pieces too, which is as large however few the edges.
        total += hidden.beside(pieces if pricer.grad else 0)
        total += pricer.project(self.project._plan, width, self.out_channels).beside(pieces)
        nodes = pricer.size(1, 3 * (self._max_steps * width + self.out_channels))
        return total.beside(nodes) + pricer.output(pricer.census.rows(1), self.out_channels)

    def _price_edges(self, pricer: Pricer, edges: Edges) -> Usage:
        walks = price_walks(pricer, self._plan, edges, self.hidden_channels, self._max_steps)
        return super()._price_edges(pricer, edges) + walks.beside(self._size_of_pieces(pricer))

    def _size_of_pieces(self, pricer: Pricer) -> int:
        return pricer.forms(self._plan.broadcast, self._plan.in_rank, self.hidden_channels)

    @torch.no_grad()
    def _reset_lift_nodes(self) -> None:
        if self.lift_nodes is not None and self.in_channels != LAZY:
            self.lift_nodes.reset_parameters()
            self.lift_nodes.weight.mul_(2)

    @torch.no_grad()
    def _reset_lift_edges(self) -> None:
        self.lift_edges.reset_parameters()
        if self.edge_dim == LAZY:
            return
        # A walk's own edges are always there, so they mostly add a constant. Its chords are what
        # message passing cannot see, and must stand out against the node features.
        self.lift_edges.weight.mul_(0.5)
        for place in _chord_operators(self.order):
            self.lift_edges.weight[place].normal_(std=3 / sqrt(self.lift_edges.in_channels))

    def _materialize(self, in_channels: int | None, edge_dim: int | None) -> None:
        if self.edge_dim == LAZY and edge_dim is not None:
            self.lift_edges._materialize(1 + edge_dim)
            self.edge_dim = edge_dim
            self._reset_lift_edges()
        if self.in_channels != LAZY or in_channels is None:
            return
        if in_channels and self.lift_nodes is not None and self.lin_root is not None:
            self.lift_nodes._materialize(in_channels)
            materialize(
                self.lin_root.weight, (self.out_channels, in_channels), self.lift_nodes.weight
            )
            self.lin_root.in_channels = in_channels
        else:
            self.lift_nodes = self.lin_root = None
        self.in_channels = in_channels
        _draw_local(self.lin_root)
        self._reset_lift_nodes()

    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        for_x = "lift_nodes.weight", "lin_root.weight"
        widths = [shapes[name][1] for name in for_x if shapes.get(name)]
        lacking = {name for name, _ in self.named_parameters()} - set(shapes)
        without_x = 0 if lacking == set(for_x) else None
        edges = shapes.get("lift_edges.weight")
        return widths[0] if widths else without_x, edges[1] - 1 if edges else None


def _draw_local(linear: Linear | None) -> None:
    if linear is not None and linear.in_channels != LAZY:
        torch.nn.init.normal_(linear.weight, std=sqrt(3 / linear.in_channels))


def _chord_operators(order: int) -> list[int]:
    """The operators of ``Basis(2, order)`` that copy an edge to two non-adjacent positions."""
    return sorted(
        place
        for stage in plan_linear(Basis(2, order)).stages
        for place, (pattern, kept) in stage.with_targets()
        if pattern == tuple(range(order)) and len(kept) == 2 and kept[1] - kept[0] > 1
    )
