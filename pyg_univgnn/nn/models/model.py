"""What the models share: the arguments of PyG's ``GIN``, and an output at one of four levels."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch_geometric.typing import Adj
from torch_geometric.utils import get_embeddings

from pyg_univgnn.algebra.options import check_choice
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.nn.pyg_module import Features, PyGModule
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.pyg_arguments import SparseBatch
from pyg_univgnn.packed.signals import split_signals
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor

LEVEL_ORDERS = {"graph": 0, "node": 1, "edge": 2, "pair": 2}

SPARSE_DEGREE = 8
"""This many edges a node fit in the margin of a price, so that the sizes alone give it."""


class Model(PyGModule):
    """Returns one row for each graph, node or edge, or the tensor of all pairs."""

    out_channels: int
    supports_edge_weight: Final[bool] = True
    supports_edge_attr: Final[bool] = True
    _node_hooks: dict[int, Callable[..., Any]] | None = None

    def __init__(
        self, in_channels: int | tuple[int, int], level: str, edge_dim: int | None
    ) -> None:
        super().__init__(in_channels, edge_dim)
        self.level = check_choice("level", level, LEVEL_ORDERS)

    @uncompiled
    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor | GraphTensor:
        inputs = self._read(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        for hook in (self._node_hooks or {}).values():
            states = inputs.graphs.unpack(self._node_states(inputs), 1)
            hook(self, (x, edge_index), split_signals(states, inputs.signals))
        if self.level != "pair":
            return split_signals(self._rows(inputs), inputs.signals)
        if inputs.signals:
            raise ValueError(
                "x has shape [..., N, C], but a GraphTensor has no axis for signals; "
                "call the model once for each, or build it with level='edge'"
            )
        return GraphTensor(2, self._rows(inputs), inputs.graphs)

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        """PyG's ``get_embeddings``, and so ``PGExplainer``, takes the output of every
        ``MessagePassing`` for a row a node. At other levels, its hook gets the nodes' last states.
        """
        if self.level == "node" or getattr(hook, "__module__", "") != get_embeddings.__module__:
            return super().register_forward_hook(hook, **options)

        self._node_hooks = self._node_hooks or OrderedDict()
        handle = RemovableHandle(self._node_hooks)
        self._node_hooks[handle.id] = hook
        return handle

    @property
    def _out_order(self) -> int:
        return LEVEL_ORDERS[self.level]

    @abstractmethod
    def _rows(self, inputs: SparseBatch) -> Tensor:
        """The output, with the caller's rows."""

    @abstractmethod
    def _node_states(self, inputs: SparseBatch) -> Tensor:
        """The last hidden state, pooled to a packed row for each node."""

    @abstractmethod
    def _price_body(self, pricer: Pricer) -> Usage:
        """All but the head."""

    def _price_head(self, pricer: Pricer, rows: int) -> Usage:
        """The layers that follow :meth:`_at_level`, on this many rows."""
        return Usage()

    def _at_level(self, packed: Tensor, edges: Edges) -> Tensor:
        """From packed rows of the level's order, the caller's, but with graphs still merged."""
        if self.level == "edge":
            return packed.index_select(0, edges.rows())
        return edges.graphs.unpack(packed, self._out_order)

    def _price(self, pricer: Pricer) -> Usage:
        if self.level == "edge":
            return self._price_body(pricer)
        head = self._price_head(pricer, pricer.census.rows(self._out_order)).released()
        output = pricer.output(pricer.census.output_rows(self._out_order), self.out_channels)
        body = self._price_body(replace(pricer, grad=pricer.grad and pricer.body_grad))
        return body + head + output

    def _price_edges(self, pricer: Pricer, edges: Edges) -> Usage:
        count, census = edges.index.size(1), pricer.census
        rows = count if self.level == "edge" else 0
        head = self._price_head(pricer, rows).released() + pricer.output(rows, self.out_channels)
        covered = min(census.rows(2), SPARSE_DEGREE * census.rows(1))
        return head + self._price_reading(pricer, max(count - covered, 0))
