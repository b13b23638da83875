"""PyG's aggregations, over the nodes of each graph."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import Aggregation, MultiAggregation, SumAggregation
from torch_geometric.nn.resolver import aggregation_resolver

from pyg_univgnn._batch.precision import widen

Choice: TypeAlias = str | Aggregation | Sequence[str | Aggregation]

BALANCE = 4
"""A sum is divided by it and all else multiplied, or the sum would drown a mean beside it."""


class Readout(Module):
    """Several aggregations are joined side by side."""

    def __init__(self, choice: Choice, in_channels: int) -> None:
        super().__init__()
        try:
            self.aggrs = ModuleList(_parts(choice))
            self.out_channels = self._width(in_channels)
        except Exception as error:
            raise ValueError(
                f"readout is {choice!r}, expected one of PyG's aggregations for {in_channels} "
                f"channels, its name, or a list of them: {error}"
            ) from error

    def forward(self, nodes: Tensor, batch: Tensor, batch_size: int) -> Tensor:
        owners, order = batch.sort(stable=True)  # Some aggregations need that.
        rows, parts = nodes.index_select(0, order), []
        for aggr in self.aggrs:
            has_weights = next(aggr.parameters(), None) is not None
            pooled = aggr(rows if has_weights else widen(rows), owners, dim_size=batch_size)
            parts.append(pooled / BALANCE if isinstance(aggr, SumAggregation) else pooled * BALANCE)
        return torch.cat(parts, dim=1).to(nodes.dtype)

    @torch.no_grad()
    def _width(self, in_channels: int) -> int:
        """No attribute gives it for all of them. A copy runs, as a call may change a module."""
        nodes = next(self.parameters(), torch.empty(0)).new_zeros(2, in_channels)
        return int(deepcopy(self).eval()(nodes, nodes[:, 0].long(), 1).size(1))


def _parts(choice: Any) -> Iterator[Aggregation]:
    if isinstance(choice, list | tuple) and choice:
        yield from (part for each in choice for part in _parts(each))
    elif isinstance(choice, MultiAggregation) and choice.mode == "cat":
        yield from _parts(list(choice.aggrs))
    elif isinstance(aggr := aggregation_resolver(choice), Aggregation):
        yield aggr
    else:
        raise TypeError(f"it is a {type(aggr).__name__}")
