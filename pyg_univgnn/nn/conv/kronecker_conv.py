"""Message passing with one product on local pairs, in the place of a PyG convolution."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Linear, Parameter
from torch_geometric.typing import Adj, Size

from pyg_univgnn import Footprint, GraphTensor, einsum, fused, row_norm, widen
from pyg_univgnn.nn import Affine, HopEmbedding, NodeUpdate, WithPresence
from pyg_univgnn.nn.base import PyGModule

SUMS_EPS = 16
"""The epsilon of the sums' layer norm. Small sums pass almost linearly, so they still count."""


class KroneckerConv(PyGModule):
    r"""Message passing beside a narrow state on the pairs within a few hops. It is called like
    ``GINEConv``, needs no ``batch``, and sees short cycles.

    .. math::
        Z_{ij} &= \rho(V x_j + h_{d(i, j)} + E e_{j \to i})

        r_i &= \sum_{jk} Z_{ij} \odot Z_{ik} \odot \mathrm{Linear}(Z_{kj})

        x'_i &= \mathrm{GCNConv}(x)_i + s_i \tanh \mathrm{MLP}(x_i, \mathrm{LayerNorm}(r_i))

    Any two of :math:`i, j, k` are at most ``hops`` apart, in either direction, and :math:`d` counts
    those hops. :math:`s_i` is the root mean square of :math:`x_i`.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        out_channels: Channels of the output.
        hops: How far the pairs reach. With 2, a product spans cycles of up to 6 nodes.
        edge_dim: Channels of ``edge_attr``, if there is one; -1 as above.
        pair_channels: Channels of :math:`Z`. Multiples of 16 are fastest on a CPU.
        act: :math:`\rho`: a name that PyG resolves, ``"cos"``, or a callable.

    Shapes:
        - **input:** ``x [..., N, in_channels]``, ``edge_index [2, E]``,
          ``edge_attr [E, edge_dim]``, ``edge_weight [E]``
        - **output:** ``[..., N, out_channels]``

    Attributes:
        lin_nodes: Three maps of 1 and ``x``, one above the other: the MLP's first layer, :math:`V`,
            and the messages. The MLP is as wide as the output, but at least twice :math:`Z`.
        lin_hops: :math:`h`.
        lin_edges: :math:`E`, of ``edge_weight`` then ``edge_attr``.
        lin_factor: The map of the third factor.
        node_update: The MLP's first layer on :math:`r`, ``lin_pairs``, and its second, ``lin_out``.
        bias: Added to the output.

    >>> KroneckerConv(4, 8)(torch.randn(5, 4), torch.tensor([[0, 1, 3], [1, 2, 4]])).shape
    torch.Size([5, 8])
    """

    hops: int
    pair_channels: int
    _options = ("act",)
    _is_conv, _takes_batch, _reads_sparse_x = True, False, True

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        hops: int = 2,
        edge_dim: int | None = None,
        pair_channels: int = 16,
        act: str | Callable[[Tensor], Tensor] = "relu",
    ) -> None:
        super().__init__(
            in_channels, edge_dim, out_channels=out_channels, pair_channels=pair_channels, hops=hops
        )
        self.act, narrow = self._find_activation(act), self.pair_channels
        self._widths = width, _, _ = max(self.out_channels, 2 * narrow), narrow, self.out_channels
        # At first the pairs mostly tell of the graph's shape, which features would drown.
        self.lin_nodes = Affine(self.in_channels, self._widths, gains=(1, 0.1, 1))
        self.lin_edges = WithPresence(self.edge_dim or 0, narrow, variance=0.25)
        self.lin_hops = HopEmbedding(self.hops, narrow)
        self.lin_factor = Linear(narrow, narrow)
        self.node_update = NodeUpdate(narrow, width, self.out_channels, act=self.act)
        self.bias = Parameter(torch.empty(self.out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor] | None,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,  # If keyword-only, torch.fx would fail before `_read`.
        size: Size = None,
    ) -> Tensor:
        """With no ``edge_dim``, a floating ``[E]`` in third place is the weight, as for GCN."""
        graph = self._read(x, edge_index, edge_weight, edge_attr, None, None, size=size)
        own, ends, messages = map(graph.on_nodes, self.lin_nodes(graph.x).split(self._widths, 1))

        # The state on the pairs, and its sums over the triangles at each node.
        edges, hops = self.lin_edges(graph.edge_features), graph.one_hot_hops().apply(self.lin_hops)
        pairs = graph.scatter(reverse=edges, onto=einsum("j->ij", ends))
        pairs, factor = fused(self._factors, pairs, hops)
        sums = einsum("ij,ik,kj->i", pairs, pairs, factor)
        update = fused(self._update, own, sums, NodeUpdate.bound(graph))

        passed = einsum("ij,j->i", graph.gcn_matrix(), messages).values.to(messages.dtype)
        return self._output(graph, (passed + update.values + self.bias).to(messages.dtype))

    def _factors(self, pairs: GraphTensor, hops: GraphTensor) -> tuple[GraphTensor, GraphTensor]:
        """Return Z, widened since a hub's sums can pass the range of half, and its linear map."""
        pairs = (pairs + hops).apply(self.act)
        return widen(pairs), pairs.apply(self.lin_factor)

    def _update(self, own: GraphTensor, sums: GraphTensor, bound: GraphTensor) -> GraphTensor:
        return self.node_update(own, row_norm(sums, SUMS_EPS), bound)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        narrow, width = self.pair_channels, max(self.out_channels, 2 * self.pair_channels)
        pairs = Footprint(2, saved=3 * narrow, scratch=3 * narrow + 24, work=6 * narrow)
        nodes = Footprint(1, saved=4 * width, scratch=6 * width)
        return pairs + Footprint(3, work=narrow) + nodes + Footprint("edges", held=narrow)

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {"lin_nodes": (1, ("in_channels",)), "lin_edges": (1, ("edge_dim",))}
