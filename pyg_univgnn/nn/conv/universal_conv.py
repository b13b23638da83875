"""The layer that takes the place of a PyG convolution."""

from collections.abc import Mapping
from math import sqrt
from typing import cast

import torch
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.options import LAZY, check_count
from pyg_univgnn._algebra.plan import max_steps, plan_hidden, plan_linear
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.nodes import take_size
from pyg_univgnn._batch.signals import split_signals
from pyg_univgnn._batch.tracing import reading, traceable
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._ops.hidden import pool_hidden
from pyg_univgnn._ops.mix import mix
from pyg_univgnn._ops.scatter import densify_edges
from pyg_univgnn._ops.walks import sum_over_walks
from pyg_univgnn.nn._activation import resolve_activation
from pyg_univgnn.nn._lazy import Reader
from pyg_univgnn.nn._saved_options import notes_defaults
from pyg_univgnn.nn._weights import materialize
from pyg_univgnn.nn.base import Features, PyGModule
from pyg_univgnn.nn.layers.linear import EquivariantLinear, Pooled
from pyg_univgnn.nn.layers.universal_layer import hidden_footprint
from pyg_univgnn.tensor import GraphTensor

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

    Attributes:
        lift_edges: :math:`F` and :math:`B`: an :class:`EquivariantLinear` from order 2.
        lift_nodes: :math:`F'`, from order 1; absent if ``in_channels`` is 0.
        project: :math:`H` and :math:`b`.
        lin_root: :math:`R`; absent if ``in_channels`` is 0.
        lin_walks: The :math:`W` side by side, shortest walks first.

    >>> conv = UniversalConv(4, 8, order=3)
    >>> edge_index, batch = torch.tensor([[0, 1, 3], [1, 2, 4]]), torch.tensor([0, 0, 0, 1, 1])
    >>> conv(torch.randn(5, 4), edge_index, batch=batch).shape
    torch.Size([5, 8])
    """

    _options = ("act",)

    @notes_defaults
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
        self.hidden_channels = width = check_count("hidden_channels", width, 1)
        self.order = check_count("order", order, 1)
        self.act = resolve_activation(act)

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
        self.lin_walks = Linear(max_steps(self.order) * width, out_channels, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start with the local terms in the lead: they carry a sparse graph's structure."""
        super().reset_parameters()
        self.project.reset_parameters()
        for linear in (self.lin_root, self.lin_walks):
            _draw_local(linear)
        self._reset_lift_nodes()
        self._reset_lift_edges()

    @traceable
    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        edge_weight: Tensor | None = None,  # If keyword-only, torch.fx would fail before `_read`.
    ) -> Tensor:
        """Pass ``batch``, which may be None for one graph: the layer looks beyond the edges.

        With no ``edge_dim``, a floating ``[E]`` in third place is the weight, as in ``GCNConv``.
        """
        edge_attr, vector, size = take_size(edge_attr, batch)
        given = x, edge_index, edge_weight, edge_attr, vector if vector is batch else LEFT_OUT
        inputs = reading(self._read)(*given, batch_size, size=size)
        graphs, orders = inputs.graphs, (2, self.order, 1)
        terms = self.lift_edges._terms(GraphTensor(2, densify_edges(inputs), graphs))
        if self.lift_nodes is not None:
            terms = terms + self.lift_nodes._terms(GraphTensor(1, inputs.x, graphs))
        plan = plan_hidden(*orders)
        pieces = mix(plan.broadcast, graphs, terms, plan.in_rank)
        del terms  # In inference, that frees the dense input.
        pooled = pool_hidden(orders, graphs, self.act, pieces, self.project.aggr)
        out = self.project(Pooled(pooled, graphs)).values

        sums = sum_over_walks(self.order, inputs.edges, self.act, pieces, inputs.edge_weight)
        # Sums over walks can pass the range of float16 where the output does not.
        with torch.autocast(out.device.type, enabled=False):
            walked = self.lin_walks((OUTPUT_SCALE * graphs.unpack(sums, 1)).to(self._like.dtype))
        # Not add(alpha=...), which torch 2.13's compiler drops after a matrix product.
        total = walked + OUTPUT_SCALE * out
        if self.lin_root is not None:
            total = total + OUTPUT_SCALE * self.lin_root(inputs.x)
        return split_signals(total.to(out.dtype), inputs.signals)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, order={self.order})"

    @property
    def _third_is_weight(self) -> bool:
        return not self.edge_dim

    @property
    def _like(self) -> Tensor:
        return cast(Tensor, self.project.bias)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width, order = self.hidden_channels, self.order
        total = hidden_footprint(self.lift_edges, 1, self.out_channels)
        total += Footprint(2, held=1 + (self.edge_dim or 0))
        # A walk is gathered and scattered, which takes as long as 20 streamed entries.
        numbers = {"scratch": 3 * width + 10 * order, "saved": order * width, "work": 20 * width}
        return total + Footprint(f"{max_steps(order)}-walks", **numbers)

    @torch.no_grad()
    def _reset_lift_nodes(self) -> None:
        if self.lift_nodes is not None and self.lift_nodes.in_channels != LAZY:
            self.lift_nodes.reset_parameters()
            self.lift_nodes.weight.mul_(2)

    @torch.no_grad()
    def _reset_lift_edges(self) -> None:
        self.lift_edges.reset_parameters()
        if self.lift_edges.in_channels == LAZY:
            return
        # A walk's own edges are always there, so they mostly add a constant. Its chords are what
        # message passing cannot see, and must stand out against the node features.
        self.lift_edges.weight.mul_(0.5)
        for place in _chord_operators(self.order):
            self.lift_edges.weight[place].normal_(std=3 / sqrt(self.lift_edges.in_channels))

    def _readers(self) -> list[Reader]:
        for_x = [Reader(name, 0, edge_attr=False) for name in ("lin_root", "lift_nodes")]
        return [Reader("lift_edges", 1, x=False), *for_x]

    def _settle_reader(self, reader: Reader, width: int) -> None:
        """The layers for ``x`` are settled together, or dropped if it has no channels."""
        if reader.edge_attr and self.edge_dim == LAZY:
            self.lift_edges._settle(width)
            self._reset_lift_edges()
        if reader.name != "lift_nodes" or self.in_channels != LAZY:
            return
        if width and self.lift_nodes is not None and self.lin_root is not None:
            self.lift_nodes._settle(width)
            materialize(self.lin_root.weight, (self.out_channels, width), self._like)
            self.lin_root.in_channels = width
        else:
            self.lift_nodes = self.lin_root = None
        _draw_local(self.lin_root)
        self._reset_lift_nodes()

    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        x, edges = super()._saved_widths(shapes)
        lacking = {name for name, _ in self.named_parameters()} - set(shapes)
        return 0 if lacking == {"lift_nodes.weight", "lin_root.weight"} else x, edges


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
