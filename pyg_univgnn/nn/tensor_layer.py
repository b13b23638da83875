"""What the layers on ``GraphTensor`` share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from pyg_univgnn.algebra.cost import Census, Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.options import check_known
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.nn.tracing import refuse_script
from pyg_univgnn.nn.weights import records_graph
from pyg_univgnn.packed.tensor import GraphTensor


class TensorLayer(torch.nn.Module):
    """Prices its input before it allocates anything for it."""

    in_order: int
    out_order: int
    out_channels: int
    __prepare_scriptable__ = refuse_script

    def estimate_cost(
        self,
        sizes: int | Sequence[int] | Tensor,
        *,
        grad: bool | None = None,
        input_grad: bool = True,
    ) -> Cost:
        """What ``forward`` compares with the limits, for graphs with these numbers of nodes.

        Args:
            sizes: The nodes in one graph, or in each graph of a batch.
            grad: Whether a backward pass can follow. By default it can, unless gradients are
                switched off here or all the weights are frozen.
            input_grad: Whether that pass reaches the input, as in any layer but the first.
        """
        check_known(in_channels=cast(int, self.in_channels))
        census = Census.of(sizes, merge=self.in_order > 0)
        return self._cost(census, records_graph(self) if grad is None else grad, input_grad)

    @property
    @abstractmethod
    def _dtype(self) -> torch.dtype: ...

    @abstractmethod
    def _price(self, pricer: Pricer) -> Usage:
        """All but the input and the output."""

    def _name(self) -> object:
        return self

    def _admit(self, x: GraphTensor) -> GraphTensor:
        """``x``, on graphs whose layout has a row for each of its own."""
        census = x._graphs.layout.census
        census = census if x.order else census.unmerged()
        cost = self._cost(census, records_graph(self, x.values), x.values.requires_grad)
        check_cost(cost, self._name(), census)
        return x if x.order else GraphTensor(0, x.values, x._graphs.unmerged())

    def _cost(self, census: Census, grad: bool, input_grad: bool) -> Cost:
        pricer = Pricer(census, self._dtype.itemsize, grad, input_grad)
        rows = census.output_rows(self.out_order)
        return pricer.cost(self._price(pricer) + pricer.output(rows, self.out_channels))
