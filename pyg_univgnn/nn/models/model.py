"""What the models share: the arguments of PyG's ``GIN``, and an output at one of four levels."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Final

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch_geometric.typing import Adj
from torch_geometric.utils import get_embeddings

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.signals import refuse_signals, split_signals
from pyg_univgnn._batch.tracing import reading, traceable
from pyg_univgnn._ops.scatter import densify
from pyg_univgnn.nn.base import Features, PyGModule
from pyg_univgnn.tensor import GraphTensor

LEVEL_ORDERS = {"graph": 0, "node": 1, "edge": 2, "pair": 2, "link": 2}


class Model(PyGModule):
    """Returns one row for each graph, node or edge, or the tensor of all pairs."""

    out_channels: int
    supports_edge_weight: Final[bool] = True
    supports_edge_attr: Final[bool] = True
    _levels: tuple[str, ...] = "graph", "node", "edge", "pair"
    _options: tuple[str, ...] = ("level",)
    _node_hooks: dict[int, Callable[..., Any]] | None = None

    def __init__(
        self, in_channels: int | tuple[int, int], level: str, edge_dim: int | None
    ) -> None:
        super().__init__(in_channels, edge_dim)
        self.level = check_choice("level", level, self._levels)

    @traceable
    def forward(
        self,
        x: Features,
        edge_index: Adj,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
    ) -> Tensor | GraphTensor:
        """The arguments of PyG's ``GIN``. Pass ``batch``, which may be None for one graph."""
        inputs = reading(self._read)(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        self._call_node_hooks(inputs, x, edge_index)
        return self._at_callers_level(inputs, self._rows(inputs))

    def _at_callers_level(self, inputs: SparseBatch, rows: Tensor) -> Tensor | GraphTensor:
        if self.level != "pair":
            return split_signals(rows, inputs.signals)
        if inputs.signals:
            refuse_signals("level='pair'", ", or build it with level='edge'")
        return GraphTensor(2, rows, inputs.callers_graphs, inputs.support)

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

    def _option(self, name: str) -> Any:
        if name == "level" and self._out_order == 2 and self.level != "link":
            return f"{self.level!r} #pairs"  # An edge's output is that of its pair.
        return super()._option(name)

    def _body_options(self) -> Iterable[str]:
        return [name for name in self._options if name not in ("level", "jk", "readout")]

    def _head_options(self, loaded: set[str]) -> Iterable[str]:
        return ["level"] if all(name in loaded for name, _ in self.named_parameters()) else []

    def _call_node_hooks(self, inputs: SparseBatch, *given: Any) -> None:
        for hook in (self._node_hooks or {}).values():
            hook(self, given, split_signals(self._node_states(inputs), inputs.signals))

    @property
    def _out_order(self) -> int:
        return LEVEL_ORDERS[self.level]

    @abstractmethod
    def _rows(self, inputs: SparseBatch) -> Tensor:
        """The output, with the caller's rows."""

    @abstractmethod
    def _node_states(self, inputs: SparseBatch) -> Tensor:
        """The last hidden state, pooled to a row for each node."""

    def _dense(self, inputs: SparseBatch) -> GraphTensor:
        """``GraphTensor.from_pyg``, of arguments that are already checked and priced."""
        return GraphTensor(2, densify(inputs), inputs.graphs)

    def _head_footprint(self, *widths: int) -> Footprint:
        """Return the footprint of the output, and of an MLP with these other widths before it."""
        per = "edges" if self.level in ("edge", "link") else self._out_order
        total = sum(widths) + self.out_channels
        return Footprint(per, held=self.out_channels, saved=total, scratch=total, work=total)
