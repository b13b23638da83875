"""Models of several layers of one width."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor
from torch.nn import Module

from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn.nn._weights import records_graph, reset_descendants
from pyg_univgnn.nn.models.model import Model
from pyg_univgnn.tensor import GraphTensor


class StackedModel(Model):
    """Takes the four counts of PyG's ``GIN``."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None,
        level: str,
        edge_dim: int | None,
    ) -> None:
        super().__init__(in_channels, level, edge_dim)
        self.hidden_channels = check_count("hidden_channels", hidden_channels, 1)
        self.num_layers = check_count("num_layers", num_layers, 1)
        out_channels = hidden_channels if out_channels is None else out_channels
        self.out_channels = check_count("out_channels", out_channels, 1)

    def reset_parameters(self) -> None:
        reset_descendants(self)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.hidden_channels}, {self.num_layers}, "
            f"{self.out_channels}, {self.extra_repr()})"
        )

    def extra_repr(self) -> str:
        return f"level={self.level!r}"

    @abstractmethod
    def _output(self, inputs: SparseBatch) -> Tensor:
        """With the rows of :meth:`_at_level`."""

    def _rows(self, inputs: SparseBatch) -> Tensor:
        return inputs.graphs.spread(self._output(inputs), self._out_order)

    def _at_level(
        self,
        pairs: GraphTensor,
        inputs: SparseBatch,
        pool: Callable[[GraphTensor, int], GraphTensor],
    ) -> Tensor:
        """A row for each edge or pair, or pooled for each node or graph. Empty graphs share one."""
        if self._out_order < 2:
            graphs = inputs.graphs if self._out_order else inputs.graphs.compact()
            return pool(
                GraphTensor(2, pairs.values, graphs, inputs.support), self._out_order
            ).values
        return self._at_edges_or_pairs(pairs.values, inputs)

    def _at_edges_or_pairs(self, pairs: Tensor, inputs: SparseBatch) -> Tensor:
        return pairs.index_select(0, inputs.edge_rows()) if self.level == "edge" else pairs

    @property
    @abstractmethod
    def _body(self) -> list[Module]:
        """The modules before the readout."""

    def _records_graph(self, *inputs: Tensor) -> bool:
        """If only the readout is trained, no state of the pairs is kept unless it reads them."""
        parts = [self] if self._out_order == 2 else self._body
        return any(records_graph(part, *inputs) for part in parts)
