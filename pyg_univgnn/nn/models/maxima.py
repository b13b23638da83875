"""What the two networks of Maron et al. share."""

from abc import abstractmethod

from torch import Tensor
from torch_geometric.nn import Linear

from pyg_univgnn.algebra.pricing import INDEX_BYTES, Pricer, Usage
from pyg_univgnn.kernels.extremes import split_maxima
from pyg_univgnn.nn.models.dense_input import DenseInputModel
from pyg_univgnn.nn.models.stack import StackedModel
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.pyg_arguments import SparseBatch


class MaximaModel(StackedModel, DenseInputModel):
    """Reads a graph or a node's row by its maxima on and off the diagonal, and a pair as it is."""

    @property
    def _read_channels(self) -> int:
        return self.hidden_channels * (1 if self._out_order == 2 else 2)

    @abstractmethod
    def _pairs(self, inputs: SparseBatch) -> Tensor:
        """The last layer's state."""

    def _node_states(self, inputs: SparseBatch) -> Tensor:
        return split_maxima(inputs.graphs.layout, self._pairs(inputs), 1).to(self._dtype)

    def _price_maxima(self, pricer: Pricer) -> Usage:
        """A gradient marks the winners, spreads to all the pairs, and is their product."""
        state = pricer.size(2, self.hidden_channels)
        if self._out_order == 2:
            return Usage()
        index = INDEX_BYTES * pricer.census.rows(2)
        return pricer.step(state + 3 * index, index, 3 * state) + pricer.layout(2)

    def _read_pairs(self, pairs: Tensor, edges: Edges) -> Tensor:
        if self._out_order < 2:
            pairs = split_maxima(edges.graphs.layout, pairs, self._out_order).to(pairs.dtype)
        return self._at_level(pairs, edges)


def glorot_linear(in_channels: int, out_channels: int) -> Linear:
    """A dense layer, drawn as in the code of both papers."""
    return Linear(in_channels, out_channels, weight_initializer="glorot", bias_initializer="zeros")
