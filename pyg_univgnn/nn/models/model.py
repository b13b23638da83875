"""What the models share: the arguments of PyG's ``GIN``, and an output at one of four levels."""

from abc import abstractmethod
from typing import Final

from torch import Tensor
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.cost import Census, Cost, Pricer
from pyg_univgnn.algebra.options import check_choice
from pyg_univgnn.nn.pyg_module import PyGModule
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.pyg_arguments import SparseBatch
from pyg_univgnn.packed.tables import uncompiled
from pyg_univgnn.packed.tensor import GraphTensor

LEVEL_ORDERS = {"graph": 0, "node": 1, "edge": 2, "pair": 2}


class Model(PyGModule):
    """Returns one row for each graph, node or edge, or the tensor of all pairs."""

    supports_edge_weight: Final[bool] = True
    supports_edge_attr: Final[bool] = True

    def __init__(self, in_channels: int, level: str, edge_dim: int | None) -> None:
        super().__init__(in_channels, edge_dim)
        self.level = check_choice("level", level, LEVEL_ORDERS)
        self._out_order = LEVEL_ORDERS[level]

    @uncompiled
    def forward(
        self,
        x: Tensor | None,
        edge_index: Adj,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor | GraphTensor:
        inputs = self._read(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        rows = self._rows(inputs)
        return GraphTensor(2, rows, inputs.graphs) if self.level == "pair" else rows

    @abstractmethod
    def _rows(self, inputs: SparseBatch) -> Tensor:
        """The output, in the order of :meth:`_at_level`."""

    @abstractmethod
    def _price_body(self, pricer: Pricer) -> Cost:
        """All but the head."""

    @property
    def _head_channels(self) -> int:
        """How many values the model stores for each row of its output."""
        return 0

    def _at_level(self, packed: Tensor, edges: Edges) -> Tensor:
        """From packed rows of the level's order, the rows that the caller gets."""
        if self.level == "edge":
            return packed.index_select(0, edges.rows())
        return edges.graphs.unpack(packed, self._out_order)

    def _price(self, census: Census) -> Cost:
        pricer = Pricer(census, self._dtype.itemsize)
        rows = 0 if self.level == "edge" else census.rows(self._out_order)
        return self._price_body(pricer) + pricer.matrix(rows, self._head_channels)

    def _price_edges(self, census: Census, edges: Edges) -> Cost:
        rows = edges.index.size(1) if self.level == "edge" else 0
        return Pricer(census, self._dtype.itemsize).matrix(rows, self._head_channels)
