"""A ``GCNConv`` with a branch on local pairs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GCNConv
from torch_geometric.typing import Adj, Size

from pyg_univgnn import Footprint
from pyg_univgnn.nn import PairBranch
from pyg_univgnn.nn.base import PyGModule


class KroneckerConv(PyGModule):
    """``WithPairs(GCNConv(...))``, which also takes the calls of ``GINEConv`` and ``SAGEConv``.

    Features of edges reach the pairs alone. Without ``x``, the ``GCNConv`` reads a constant. A
    bipartite graph is read as one undirected graph, and the rows of its targets are returned.

    Args:
        in_channels: Channels of ``x``; 0 if there are none, -1 to take them from the first call. A
            pair gives those of the sources and the targets.
        out_channels: Channels of the output.
        hops, max_degree, edge_dim, pair_channels: As in :class:`WithPairs`.
        act: As in :class:`PairBranch`.
        improved, cached, add_self_loops, normalize, bias, **kwargs: As in ``GCNConv``.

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
    _options = ("max_degree",)
    _is_conv, _takes_batch, _takes_two_sides, _reads_sparse_x = True, False, True, True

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
        self.pairs = PairBranch(
            self.in_channels,
            self.out_channels,
            hops=hops,
            edge_dim=edge_dim,
            pair_channels=pair_channels,
            act=act,
        )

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
        features = graph.x if graph.x.size(1) else graph.x.new_ones(graph.x.size(0), 1)
        edges = (
            graph.edge_index if self.conv.flow == "source_to_target" else graph.edge_index.flip(0)
        )
        conv = self._unmasked_conv() if getattr(self.conv, "explain", False) else self.conv
        out = conv(features, edges, graph.edge_weight if graph.is_weighted else None)
        return self._output(graph, (out + self.pairs(graph)).to(out.dtype))

    def _unmasked_conv(self) -> Module:
        """Return the ``GCNConv`` without its cache and an explainer's mask, which is in the weights."""
        conv = self.conv
        with torch.random.fork_rng([]):
            twin = GCNConv(
                1,
                1,
                conv.improved,
                False,
                conv.add_self_loops,
                conv.normalize,
                aggr=conv.aggr_module,
                flow=conv.flow,
            )
        twin.lin, twin.bias = conv.lin, conv.bias
        return twin

    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, besides the copies of its input."""
        width = self.out_channels
        messages = Footprint("edges", saved=width + 6, scratch=2 * width + 8)
        return messages + Footprint(1, saved=2 * width, scratch=4 * width) + self.pairs.footprint()

    def _argument(self, name: str, default: Any) -> Any:
        value = getattr(self.conv, name, default)
        if name == "bias":
            return value is not None
        if name == "add_self_loops" and value == getattr(self.conv, "normalize", None):
            return None
        return vars(self).get(name, value)

    def _readers(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {"pairs.lin_nodes": (0, ("in_channels",)), "pairs.lin_edges": (0, ("edge_dim",))}
