"""Message passing with one product on local pairs, in the place of a PyG convolution."""

import torch
from torch import Tensor
from torch.nn import Linear, Parameter
from torch_geometric.typing import Adj, Size

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.nodes import take_size
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.signals import split_signals
from pyg_univgnn._batch.tracing import is_traced, reading, traceable
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.functional.fusion import fused
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.nn import node_path
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._lazy import Reader
from pyg_univgnn.nn._saved_options import notes_defaults
from pyg_univgnn.nn._weights import reset_descendants
from pyg_univgnn.nn.base import Features, PyGModule
from pyg_univgnn.nn.first_layers import Affine, HopEmbedding, WithPresence, one_hot_hops
from pyg_univgnn.nn.node_path import NodeUpdate, add_into, on_graphs
from pyg_univgnn.tensor import GraphTensor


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

    _options = ("act",)
    _takes_batch, _reads_sparse_x = False, True

    @notes_defaults
    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        hops: int = 2,
        edge_dim: int | None = None,
        pair_channels: int = 16,
        act: str | Activation = "relu",
    ) -> None:
        super().__init__(in_channels, edge_dim)
        self.out_channels = check_count("out_channels", out_channels, 1)
        self.pair_channels = narrow = check_count("pair_channels", pair_channels, 1)
        self.hops, self.act = check_count("hops", hops, 1), find_activation(act)
        self._widths = width, _, _ = max(self.out_channels, 2 * narrow), narrow, self.out_channels
        # At first the pairs mostly tell of the graph's shape, which features would drown.
        self.lin_nodes = Affine(self.in_channels, self._widths, gains=(1, 0.1, 1))
        self.lin_edges = WithPresence(self.edge_dim or 0, narrow, variance=0.25)
        self.lin_hops = HopEmbedding(self.hops, narrow)
        self.lin_factor = Linear(narrow, narrow)
        self.node_update = NodeUpdate(narrow, width, self.out_channels, self.act)
        self.bias = Parameter(torch.empty(self.out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_descendants(self)
        torch.nn.init.zeros_(self.bias)

    @traceable
    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,  # If keyword-only, torch.fx would fail before `_read`.
        size: Size = None,
    ) -> Tensor:
        """With no ``edge_dim``, a floating ``[E]`` in third place is the weight, as for GCN."""
        edge_attr, edge_weight, by_position = take_size(edge_attr, edge_weight)
        given = x, edge_index, edge_weight, edge_attr, None, None
        inputs = reading(self._read)(*given, size=by_position if size is None else size)
        own, ends, messages = self.lin_nodes(inputs.x).split(self._widths, dim=1)
        rows = node_path.compress(self._triangles(inputs, self._pairs(inputs, ends)))
        update = self.node_update(
            on_graphs(inputs, 1, own), rows, node_path.size_of(inputs.x)
        ).values
        out = node_path.pass_messages(inputs, node_path.gcn_matrix(inputs), messages)
        return split_signals(add_into(out, update, self.bias), inputs.signals)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, hops={self.hops})"

    def _pairs(self, inputs: SparseBatch, ends: Tensor) -> Tensor:
        z = add_into(node_path.spread(inputs, ends), self.lin_hops(one_hot_hops(inputs)))
        edges = widen(self.lin_edges(inputs.edge_features()))
        add = Tensor.index_add if is_traced() else Tensor.index_add_  # vmap may batch only edges.
        return add(widen(z), 0, inputs.reverse_rows(), edges).to(z.dtype)

    def _factors(self, z: GraphTensor) -> tuple[GraphTensor, GraphTensor]:
        z = z.apply(self.act)
        return z.to(torch.promote_types(z.dtype, torch.float32)), z.apply(self.lin_factor)

    def _triangles(self, inputs: SparseBatch, z: Tensor) -> Tensor:
        """In at least single precision, as the sums at a hub can pass the range of half."""
        pairs, factor = fused(self._factors, on_graphs(inputs, 2, z))
        return einsum("ij,ik,kj->i", pairs, pairs, factor).values

    @property
    def _third_is_weight(self) -> bool:
        return not self.edge_dim

    @property
    def _like(self) -> Tensor:
        return self.bias

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        narrow, width = self.pair_channels, max(self.out_channels, 2 * self.pair_channels)
        pairs = Footprint(2, saved=3 * narrow, scratch=4 * narrow, work=6 * narrow) + Footprint(
            3, work=narrow
        )
        nodes = Footprint(1, saved=4 * width, scratch=6 * width)
        return pairs + nodes + Footprint("edges", held=narrow)

    def _readers(self) -> list[Reader]:
        return [Reader("lin_nodes", 1, edge_attr=False), Reader("lin_edges", 1, x=False)]
