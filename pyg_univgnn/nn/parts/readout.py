"""From the nodes of each graph to one row: by our default, or by PyG's aggregations."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.nn import Aggregation, MultiAggregation, SumAggregation
from torch_geometric.nn.resolver import aggregation_resolver

from pyg_univgnn._batch.precision import widen
from pyg_univgnn.functional import einsum
from pyg_univgnn.tensor import GraphTensor

Choice: TypeAlias = str | Aggregation | Sequence[str | Aggregation]

BALANCE = 4


class SumMeanMax(Module):
    """Pools each graph's nodes by a quarter of their sum, their mean and their maximum.

    Some properties of a graph add up over its nodes, some do not grow with it, and some need only
    one node of a kind. All three are zero for a graph with no nodes.

    Shapes:
        - **input:** ``[n, in_channels]`` for each graph
        - **output:** ``[B, out_channels]``, which is ``3 * in_channels``

    >>> SumMeanMax(1)(GraphTensor.from_set(torch.tensor([1.0, 5.0]), None))
    tensor([[1.5000, 3.0000, 5.0000]])
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.out_channels = 3 * in_channels

    def forward(self, nodes: GraphTensor) -> Tensor:
        values = widen(nodes.values)
        sums, sizes = einsum("i->", nodes.with_values(values)).values, nodes.sizes[:, None]
        owners = nodes.batch[:, None].expand_as(values)
        # With zeros to start from, torch would share the gradient of a maximum of 0 with them.
        maxima = torch.full_like(sums, -torch.inf).scatter_reduce(0, owners, values, "amax")
        pooled = sums / BALANCE, sums / sizes.clamp(min=1), maxima.where(sizes > 0, 0)
        return torch.cat(pooled, dim=1).to(nodes.dtype)


class Readout(Module):
    """Pools each graph's nodes by several aggregations, and joins the results side by side.

    A sum is divided by 4 and all else multiplied by 4, so that a sum does not drown a mean.

    Args:
        choice: One of PyG's aggregations, its name, or a list of them.
        in_channels: Channels of the nodes.

    Shapes:
        - **input:** ``[n, in_channels]`` for each graph
        - **output:** ``[B, out_channels]``

    >>> Readout(["sum", "mean"], 1)(GraphTensor.from_set(torch.ones(2, 1), None))
    tensor([[0.5000, 4.0000]])
    """

    def __init__(self, choice: Choice, in_channels: int) -> None:
        super().__init__()
        try:
            self.aggrs = ModuleList(_flatten(choice))
            self.out_channels = self._measure_width(in_channels)
        except Exception as error:
            raise ValueError(
                f"readout is {choice!r}, expected one of PyG's aggregations for {in_channels} "
                f"channels, its name, or a list of them: {error}"
            ) from error

    def forward(self, nodes: GraphTensor) -> Tensor:
        if nodes.order != 1:
            raise ValueError(f"nodes has order {nodes.order}, expected 1")
        return self._pool(nodes.values, nodes.batch, nodes.sizes.size(0))

    def _pool(self, nodes: Tensor, batch: Tensor, batch_size: int) -> Tensor:
        owners, order = batch.sort(stable=True)  # Some aggregations need sorted nodes.
        rows, parts = nodes.index_select(0, order), []
        for aggr in self.aggrs:
            has_weights = next(aggr.parameters(), None) is not None
            pooled = aggr(rows if has_weights else widen(rows), owners, dim_size=batch_size)
            parts.append(pooled / BALANCE if isinstance(aggr, SumAggregation) else pooled * BALANCE)
        return torch.cat(parts, dim=1).to(nodes.dtype)

    @torch.no_grad()
    def _measure_width(self, in_channels: int) -> int:
        """Return the output's width. A copy runs for that, since a call may change a module."""
        nodes = next(self.parameters(), torch.empty(0)).new_zeros(2, in_channels)
        return int(deepcopy(self).eval()._pool(nodes, nodes[:, 0].long(), 1).size(1))


def _flatten(choice: Any) -> Iterator[Aggregation]:
    if isinstance(choice, list | tuple) and choice:
        yield from (aggr for entry in choice for aggr in _flatten(entry))
    elif isinstance(choice, MultiAggregation) and choice.mode == "cat":
        yield from _flatten(list(choice.aggrs))
    elif isinstance(aggr := aggregation_resolver(choice), Aggregation):
        yield aggr
    else:
        raise TypeError(f"it is a {type(aggr).__name__}")
