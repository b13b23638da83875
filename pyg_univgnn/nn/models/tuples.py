"""From the pairs of ``KroneckerGNN`` to a state of higher order, and back."""

import operator
from functools import reduce

from torch.nn import Module, ModuleList

from pyg_univgnn._algebra.equation import LETTERS, pairs_into_tuples
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.nn._weights import GainLinear
from pyg_univgnn.tensor import GraphTensor


class TupleEmbedding(Module):
    """The sum of a linear map of each pair in a tuple. Repeated nodes give diagonal pairs."""

    def __init__(self, channels: int, order: int) -> None:
        super().__init__()
        self.equations = pairs_into_tuples(order)
        gain = (3 / len(self.equations)) ** 0.5  # It keeps the variance.
        self.lins = ModuleList(
            GainLinear(channels, channels, gain, bias=False) for _ in self.equations
        )

    def forward(self, pairs: GraphTensor) -> GraphTensor:
        maps = zip(self.equations, self.lins, strict=True)
        return reduce(operator.add, (einsum(each, pairs.apply(lin)) for each, lin in maps))


def read_pairs(tuples: GraphTensor) -> GraphTensor:
    """For each (i, j), the entry (i, j, ..., j) plus the mean of all that start so."""
    repeated = einsum(f"i{'j' * (tuples.order - 1)}->ij", tuples)
    return repeated + einsum(f"{LETTERS[: tuples.order]}->ij", tuples, aggr="mean")
