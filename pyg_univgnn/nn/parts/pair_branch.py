"""The correction that local pairs add to a convolution's output."""

from math import sqrt
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch_geometric.utils import scatter

from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.options import LAZY, check_channels, check_count
from pyg_univgnn._algebra.paths import BOUND, num_features
from pyg_univgnn._batch.precision import squared_lengths
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import uncompiled
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn._ops.branch import Call, Operands, correct
from pyg_univgnn._ops.paths import path_table
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn._activation import find_activation
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import Projection


class PairBranch(Part):
    r"""What :class:`WithPairs` adds to a convolution: each node's sum over its local pairs, each of
    which knows the paths between its two nodes. It starts at zero.

    .. math::
        g_i = W \Big( s_i (1 + 50 \gamma) \odot
        \sum_j \rho(T p_{ij} + E e_{j \to i}) \odot (1 + V x_j) \Big)

    :math:`p_{ij}` counts the paths from :math:`j` to :math:`i` by the cycles that they close, and
    :math:`s_i` falls as a node has more of them. The result is :math:`g_i`, shrunk below a bound
    that grows with :math:`x_i`. The manual's page on ``WithPairs`` has the whole definition.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call.
        out_channels: Channels of the output; -1 as above.
        hops: Those of the ``GraphInput``.
        edge_dim: Channels of ``edge_attr``, if it is to be read; -1 as above.
        pair_channels: Channels of each pair. Multiples of 16 are fastest on a CPU.
        act: :math:`\rho`: a name that PyG resolves, ``"cos"``, or a callable.

    Shapes:
        - **input:** a ``GraphInput`` with ``x [N, in_channels]``
        - **output:** ``[N, out_channels]``

    Attributes:
        lin_nodes: :math:`V`.
        lin_paths: :math:`T`.
        lin_edges: :math:`E`.
        lin_out: The transpose of :math:`W`.
        gate_bias: :math:`\gamma`, which starts at zero.

    >>> import torch
    >>> graph = GraphInput.from_pyg(torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]]), hops=2)
    >>> PairBranch(4, 8)(graph).shape
    torch.Size([3, 8])
    """

    _options = ("act",)
    _is_resized = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        hops: int = 2,
        edge_dim: int | None = None,
        pair_channels: int = 16,
        act: str | Activation = "relu",
    ) -> None:
        super().__init__()
        self.hops, self.act = check_count("hops", hops, 1), find_activation(act)
        self.pair_channels = width = check_count("pair_channels", pair_channels, 1)
        features = num_features(self.hops)
        edge_dim = check_channels("edge_dim", edge_dim, 0) if edge_dim else None
        self.lin_nodes = Projection(check_channels("in_channels", in_channels, 0), width, 0.3)
        self.lin_paths = Projection(features, width, sqrt(features))
        self.lin_edges = Projection(edge_dim, width, 1.5) if edge_dim else None
        self.lin_out = Projection(check_channels("out_channels", out_channels, 1), width, 0)
        self.gate_bias = Parameter(torch.zeros(width))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.zeros_(self.gate_bias)

    def forward(self, graph: GraphInput, out_channels: int | None = None) -> Tensor:
        """Return the correction. ``out_channels`` is needed only if it was built with -1."""
        batch, x, (nodes, edges, out) = graph._batch, graph.x, self._sized()
        if graph.hops != self.hops:
            raise ValueError(f"the input has hops={graph.hops}, expected hops={self.hops}")
        widths = x.size(1), batch.edge_attr.size(1), out_channels or out.in_channels
        edge_dim = edges.in_channels if edges else widths[1]
        if widths != (nodes.in_channels, edge_dim, out.in_channels):
            self._resize(*widths)
        # A layer that narrows is usually a classifier, where the pairs would learn labels by heart.
        bound = BOUND * min(1, out.in_channels / max(nodes.in_channels, 1)) ** 4
        edge_attr, of_edges = (batch.edge_attr, edges.matrix()) if edges else (None, None)
        weights = nodes.matrix(), self.lin_paths.matrix(), out.matrix(), self.gate_bias
        operands = Operands(x, *weights, edge_attr, of_edges, _further_sizes(graph))
        call = Call(batch.edges, cast(Support, batch.support), path_table(batch), self.act, bound)
        return correct(call, operands)

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width, features = self.pair_channels, num_features(self.hops)
        pairs = Footprint(2, held=features, saved=width, scratch=3 * width, work=features * width)
        out = max(self.lin_out.in_channels, 1)
        nodes = Footprint(1, saved=2 * width, scratch=3 * out)
        return pairs + Footprint(3, work=16) + nodes + Footprint("edges", held=width)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Take the widths of the saved weights, if the branch has not learned anything yet."""
        for name in "lin_nodes", "lin_edges", "lin_out":
            layer, saved = getattr(self, name), state_dict.get(f"{prefix}{name}.weight")
            if layer is None or saved is None or is_lazy(saved):
                continue
            differs = saved.size(-1) != layer.in_channels
            if differs and (layer.in_channels == LAZY or not self._is_trained()):
                layer.resize(saved.size(-1), self.lin_paths.weight)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _is_trained(self) -> bool:
        return not is_lazy(self.lin_out.weight) and bool(self.lin_out.weight.any())

    def _sized(self) -> tuple[Any, ...]:
        """Return the maps whose widths follow ``x``, ``edge_attr`` and the output."""
        return self.lin_nodes, self.lin_edges, self.lin_out

    @uncompiled
    def _resize(self, *widths: int) -> None:
        """Take the widths of this call: once, and only if the branch has not learned anything."""
        for name, layer, width in zip(
            ("x", "edge_attr", "the output"), self._sized(), widths, strict=True
        ):
            if layer is None or layer.in_channels == width:
                continue
            if layer.in_channels != LAZY and (self._is_resized or self._is_trained()):
                raise ValueError(
                    f"{name} has {width} channels, but the pairs are built for {layer.in_channels}"
                )
            # No public function tells whether a DistributedDataParallel holds the old shapes.
            if getattr(DistributedDataParallel, "_active_ddp_module", None) is not None:
                raise RuntimeError(
                    f"{name} has {width} channels, but the pairs expected {layer.in_channels}. "
                    f"Call the model once before DistributedDataParallel, as for a lazy module"
                )
            layer.resize(width, self.lin_paths.weight)
        self._is_resized = True


def _further_sizes(graph: GraphInput) -> Tensor | None:
    """Return ``Operands.sizes``, so that a node without features may still be corrected.

    It is 1 if there is no ``x``, and in a bipartite graph the mean size of the node's neighbours.
    """
    x = graph.x
    if not x.size(1):
        return x.new_ones(x.size(0), 1)
    if graph._batch.num_targets is None:
        return None
    sources, targets = graph.edge_index
    sizes = squared_lengths(x).index_select(0, sources) / x.size(1)
    return scatter(sizes, targets, 0, x.size(0), "mean")
