"""A ``GCNConv`` with a branch on local pairs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.nn import GCNConv
from torch_geometric.typing import Adj, Size

from pyg_univgnn import Footprint
from pyg_univgnn.nn import GraphInput, PairBranch
from pyg_univgnn.nn.base import PyGModule


class KroneckerConv(PyGModule):
    """``WithPairs(GCNConv(...))``, which also takes the calls of ``GINEConv`` and ``SAGEConv``.

    Features of edges reach the pairs alone. Without ``x``, the ``GCNConv`` reads a constant. A
    bipartite graph is read as one undirected graph, and the rows of its targets are returned.
    Where ``GCNConv`` has no definite result, a negative degree counts by its size, and the weights
    of a node's repeated self-loops add up.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call. A
            pair gives those of the sources and the targets.
        out_channels: Channels of the output.
        hops, max_degree, edge_dim, pair_channels: As in :class:`WithPairs`.
        act: As in :class:`PairBranch`.
        improved, cached, add_self_loops, normalize, bias: As in ``GCNConv``.
        **kwargs: For ``GCNConv``, such as ``flow``.

    Shapes:
        - **input:** ``x [..., N, in_channels]`` or a pair of them, ``edge_index [2, E]``,
          ``edge_attr [E, edge_dim]``, ``edge_weight [E]``
        - **output:** ``[..., N, out_channels]``

    Attributes:
        conv: The ``GCNConv``.
        pairs: The :class:`PairBranch`.

    >>> KroneckerConv(4, 8)(torch.randn(5, 4), torch.tensor([[0, 1, 3], [1, 2, 4]])).shape
    torch.Size([5, 8])
    """

    hops: int
    _cached_edge_index: tuple[Tensor, Tensor] | None = None
    _options: tuple[str, ...] = "max_degree", "improved", "add_self_loops", "normalize"
    _is_conv, _takes_batch, _takes_two_sides, _reads_sparse_x = True, False, True, True
    _wraps_conv, _constant_readers = True, ("conv.lin",)
    _homes: Mapping[str, str] = {
        **dict.fromkeys(["improved", "cached", "add_self_loops", "normalize"], "conv"),
        "act": "pairs",
    }
    """The part that holds each option which may be set by hand."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        hops: int = 2,
        max_degree: int | None = 16,
        edge_dim: int | None = None,
        pair_channels: int = 16,
        act: str | Callable[[Tensor], Tensor] = "relu",
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, edge_dim, out_channels=out_channels, pair_channels=pair_channels, hops=hops
        )
        self.max_degree = self._check_max_degree(max_degree)
        options = improved, cached, add_self_loops, normalize, bias
        self.conv = GCNConv(self.in_channels or 1, self.out_channels, *options, **kwargs)
        self.__dict__["flow"] = self.conv.flow  # Explainers ask the outermost module for it.
        if self.conv.node_dim not in (-2, 0):
            raise ValueError(f"node_dim is {self.conv.node_dim}, but x is read as [..., N, C]")
        self.pairs = PairBranch(
            self.in_channels,
            self.out_channels,
            hops=hops,
            edge_dim=edge_dim,
            pair_channels=pair_channels,
            act=act,
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._cached_edge_index = None

    def forward(
        self,
        x: Tensor | tuple[Tensor | None, Tensor | None] | None,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,  # If keyword-only, torch.fx would fail before `_read`.
        size: Size = None,
    ) -> Tensor:
        """With no ``edge_dim``, a floating ``[E]`` in third place is the weight, as for GCN."""
        arguments = x, edge_index, edge_weight, edge_attr, None, None
        graph = self._read(*arguments, size=size, flow=self.conv.flow)
        # The steps of GCNConv.forward follow, in shapes that no value decides. So they compile
        # whole, and never make the host wait for a device.
        x, conv = graph.x, self.conv
        nodes = conv.lin(x if x.size(1) else x.new_ones(x.size(0), 1))
        dtype, precision = nodes.dtype, torch.promote_types(nodes.dtype, torch.float32)
        nodes = pad(nodes.to(precision), (0, 0, 0, 1))  # With the spare node of `_with_loops`.
        edges, weight = graph.edge_index, graph.edge_weight.to(precision)
        if conv.normalize and self._cached_edge_index is not None and not self.explain:
            edges, weight = self._cached_edge_index
        elif conv.normalize:
            if conv.add_self_loops:
                is_matrix = not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided
                given = edge_weight, None if self.edge_dim else edge_attr
                has_weights = is_matrix or any(isinstance(each, Tensor) for each in given)
                edges, weight = _with_loops(graph, weight, has_weights, conv.improved)
            weight = _normalized(edges, weight, x.size(0) + 1)
            if conv.cached and not self.explain:
                with torch.inference_mode(False):  # Training may follow an evaluation.
                    self._cached_edge_index = edges.clone(), weight.clone()

        if conv.explain:
            conv.explain = False  # The explainer's mask is already in the weights.
        edges = edges if conv.flow == "source_to_target" else edges.flip(0)
        scales = weight if conv.normalize or graph.is_weighted else None
        out = conv.propagate(edges, x=nodes, edge_weight=scales)
        out = out[:-1] if conv.bias is None else out[:-1] + conv.bias
        return self._output(graph, (out + self.pairs(graph)).to(dtype))

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width = self.out_channels
        messages = Footprint("edges", saved=width + 6, scratch=2 * width + 8)
        return messages + Footprint(1, saved=2 * width, scratch=4 * width) + self.pairs.footprint()

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        of_x = dict.fromkeys(["conv.lin", "pairs.lin_nodes"], (0, ("in_channels",)))
        return {**of_x, "pairs.lin_edges": (0, ("edge_dim",))}

    # The options of the two parts are the layer's own.

    def __getattr__(self, name: str) -> Any:
        # If to_hetero or HeteroConv found add_self_loops, they would refuse bipartite graphs.
        if name in self._homes and name != "add_self_loops":
            return getattr(getattr(self, self._homes[name]), name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "decomposed_layers" and "conv" in self._modules:
            self.conv.decomposed_layers = value
        if name in self._homes:
            setattr(getattr(self, self._homes[name]), name, value)
        else:
            super().__setattr__(name, value)

    def _option(self, name: str) -> Any:
        return self.conv.add_self_loops if name == "add_self_loops" else super()._option(name)

    def _argument(self, name: str, default: Any) -> Any:
        return self.conv.bias is not None if name == "bias" else getattr(self, name, default)

    def _defaults(self) -> dict[str, Any]:
        return {"add_self_loops": self.normalize}


def _with_loops(
    graph: GraphInput, weight: Tensor, has_weights: bool, improved: bool
) -> tuple[Tensor, Tensor]:
    """Return the edges and their weights, with one loop at each node.

    The loops that were there hand over their weight, and move to a spare node after the last.
    Unless the caller's graph ``has_weights``, any weights are an explainer's mask. ``GCNConv`` then
    ignores ``improved``, and takes repeated loops for one.
    """
    edges, num_nodes = graph.edge_index, graph.x.size(0)
    is_loop = edges[0] == edges[1]
    loops = weight.new_full((num_nodes,), 2 if improved and has_weights else 1)
    if graph.is_weighted:
        own = torch.stack([is_loop.to(weight.dtype), weight.where(is_loop, 0)], dim=1)
        counts, sums = own.new_zeros(num_nodes, 2).index_add(0, edges[0], own).unbind(1)
        loops = loops.where(counts == 0, sums if has_weights else sums / counts.clamp(min=1))
    nodes = torch.arange(num_nodes, device=edges.device).expand(2, -1)
    return torch.cat([edges.where(~is_loop, num_nodes), nodes], dim=1), torch.cat([weight, loops])


def _normalized(edges: Tensor, weight: Tensor, num_nodes: int) -> Tensor:
    """Return each weight over the roots of the degrees at its ends, or 0 if one of those is 0."""
    sources, targets = edges
    degrees = weight.new_zeros(num_nodes).index_add(0, targets, weight).abs()
    scales = degrees.masked_fill(degrees == 0, torch.inf).rsqrt()
    return scales.index_select(0, sources) * weight * scales.index_select(0, targets)
