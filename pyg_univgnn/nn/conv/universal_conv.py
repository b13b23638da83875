"""The layer that takes the place of a PyG convolution."""

from collections.abc import Callable
from math import ceil, sqrt
from types import EllipsisType
from typing import Any, cast

import torch
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj

from pyg_univgnn import Basis, Footprint
from pyg_univgnn.nn import EquivariantLinear, pool_lifted
from pyg_univgnn.nn.base import PyGModule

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

    order: int
    _options = ("act",)
    _is_conv = True

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        hidden_channels: int | None = None,
        *,
        order: int = 2,
        edge_dim: int | None = None,
        act: str | Callable[[Tensor], Tensor] = "relu",
    ) -> None:
        super().__init__(in_channels, edge_dim, out_channels=out_channels, order=order)
        width = self._defaults()["hidden_channels"] if hidden_channels is None else hidden_channels
        self.hidden_channels = width = self._check_count("hidden_channels", width, 1)
        self.act = self._pointwise_activation(act)

        # Lifting x from order 1 spans the same maps as lifting it from the diagonal of order 2,
        # with no redundant weights and without a dense tensor of its zeros.
        edge_channels = -1 if edge_dim == -1 else 1 + (edge_dim or 0)
        self.lift_edges = EquivariantLinear(edge_channels, width, out_order=order)
        self.lift_nodes: EquivariantLinear | None = None
        self.lin_root: Linear | None = None
        if self.in_channels:
            self.lift_nodes = EquivariantLinear(
                self.in_channels, width, in_order=1, out_order=order, bias=False
            )
            self.lin_root = Linear(self.in_channels, out_channels, bias=False)
        self.project = EquivariantLinear(width, out_channels, in_order=order, out_order=1)
        self.lin_walks = Linear(max(order - 1, 1) * width, out_channels, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start with the local terms in the lead: they carry a sparse graph's structure."""
        self.project.reset_parameters()
        _draw_local(self.lin_root)
        _draw_local(self.lin_walks)
        _draw_node_lift(self.lift_nodes)
        _draw_edge_lift(self.lift_edges)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor] | None,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        batch: Tensor | EllipsisType | None = ...,
        batch_size: int | None = None,
        edge_weight: Tensor | None = None,  # If keyword-only, torch.fx would fail before `_read`.
    ) -> Tensor:
        """Pass ``batch``, which may be None for one graph: the layer looks beyond the edges.

        With no ``edge_dim``, a floating ``[E]`` in third place is the weight, as in ``GCNConv``.
        """
        graph = self._read(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        out, walks = pool_lifted(graph, self.lift_edges, self.lift_nodes, self.act, self.project)
        # Sums over walks can pass the range of float16 where the output does not.
        with torch.autocast(out.device.type, enabled=False):
            total = self.lin_walks((OUTPUT_SCALE * walks).to(graph.x.dtype))
        # Not add(alpha=...), which torch 2.13's compiler drops after a matrix product.
        total = total + OUTPUT_SCALE * out
        if self.lin_root is not None:
            total = total + OUTPUT_SCALE * self.lin_root(graph.x)
        return self._output(graph, total.to(out.dtype))

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width, order = self.hidden_channels, self.order
        operators, patterns = (
            self.lift_edges.weight.size(0),
            len(cast(Tensor, self.lift_edges.bias)),
        )
        # The hidden tensor is given by forms on pairs, about one for every eight operators.
        forms = operators * max(width, 16) / 8 if order > 1 else 0
        total = Footprint(2, held=16 + 2 * (self.edge_dim or 0), saved=forms, scratch=1.5 * forms)
        nodes = operators * width / 3 + 2 * self.out_channels
        total += Footprint(1, saved=nodes, scratch=nodes)
        total += Footprint(order, work=width * ceil(patterns / 15))
        # A walk is gathered and scattered, which takes as long as 20 streamed entries.
        numbers = {"scratch": 3 * width + 10 * order, "saved": order * width, "work": 20 * width}
        return total + Footprint(f"{max(order - 1, 1)}-walks", **numbers)

    def _defaults(self) -> dict[str, Any]:
        return {"hidden_channels": max(self.out_channels, 16)}

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        of_x = 0, ("in_channels",)
        return {"lift_edges": (1, ("edge_dim",)), "lift_nodes": of_x, "lin_root": of_x}

    def _draw_reader(self, name: str) -> None:
        if name == "lift_edges":
            _draw_edge_lift(self.lift_edges)
        elif name == "lin_root":  # Of the two readers of x, it is the second to get its width.
            _draw_local(self.lin_root)
            _draw_node_lift(self.lift_nodes)


def _draw_local(linear: Linear | None) -> None:
    if linear is not None and linear.in_channels != -1:
        torch.nn.init.normal_(linear.weight, std=sqrt(3 / linear.in_channels))


@torch.no_grad()
def _draw_node_lift(lift: EquivariantLinear | None) -> None:
    if lift is not None and lift.in_channels != -1:
        lift.reset_parameters()
        lift.weight.mul_(2)


@torch.no_grad()
def _draw_edge_lift(lift: EquivariantLinear) -> None:
    """A walk's own edges are always there, so they mostly add a constant. Its chords are what
    message passing cannot see, and must stand out against the node features.
    """
    lift.reset_parameters()
    if lift.in_channels == -1:
        return
    lift.weight.mul_(0.5)
    for place, operator in enumerate(Basis(2, lift.out_order)):
        # A chord's operator copies an edge to two positions that do not follow each other.
        (source, target), outputs = operator.inputs, operator.outputs
        is_copy = len(set(outputs)) == len(outputs) and source in outputs and target in outputs
        if is_copy and abs(outputs.index(source) - outputs.index(target)) > 1:
            lift.weight[place].normal_(std=3 / sqrt(lift.in_channels))
