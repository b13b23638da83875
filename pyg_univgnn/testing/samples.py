"""A batch that can be relabelled, taken apart, and handed to a function."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_univgnn.packed.adjacency import is_adjacency
from pyg_univgnn.packed.tensor import GraphTensor


class Relabelling(NamedTuple):
    """For one graph, the old id of each new node and edge."""

    nodes: Tensor
    edges: Tensor


@dataclass(frozen=True)
class DenseSample:
    graphs: list[Tensor]
    sizes: list[int]

    @property
    def edge_counts(self) -> list[int]:
        return [0] * len(self.sizes)

    def alone(self, graph: int) -> "DenseSample":
        return DenseSample([self.graphs[graph]], [self.sizes[graph]])

    def relabelled(self, relabellings: Sequence[Relabelling]) -> "DenseSample":
        pairs = zip(self.graphs, relabellings, strict=True)
        return DenseSample([permute(t, each.nodes, t.dim() - 1) for t, each in pairs], self.sizes)

    def feed(self, function: Callable[..., Any]) -> Any:
        return function(GraphTensor.from_list(self.graphs, self.sizes))


@dataclass(frozen=True)
class SparseSample:
    graphs: list[Data]

    @property
    def sizes(self) -> list[int]:
        return [graph.num_nodes for graph in self.graphs]

    @property
    def edge_counts(self) -> list[int]:
        return [graph.num_edges for graph in self.graphs]

    def alone(self, graph: int) -> "SparseSample":
        return SparseSample([self.graphs[graph]])

    def relabelled(self, relabellings: Sequence[Relabelling]) -> "SparseSample":
        return SparseSample(list(map(_relabel, self.graphs, relabellings)))

    def feed(self, function: Callable[..., Any]) -> Any:
        """By name if ``function`` names any of the batch's attributes, or else the batch whole."""
        data = Batch.from_data_list(self.graphs)
        known = {"x": None, **data.to_dict(), "batch_size": data.num_graphs}
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        named = {name: known[name] for name in parameters if name in known}
        # PyG's users also call the whole batch `batch`.
        return function(**named) if named and list(parameters) != ["batch"] else function(data)


Sample = DenseSample | SparseSample


def read_sample(data: Any) -> Sample:
    if isinstance(data, GraphTensor):
        return DenseSample(data.to_list(), data.sizes.tolist())
    graphs = data.to_data_list() if isinstance(data, Batch) else data
    graphs = (
        list(graphs) if hasattr(graphs, "__len__") and not isinstance(graphs, Data) else [graphs]
    )
    for graph in graphs:
        if not isinstance(graph, Data):
            raise TypeError(
                f"data holds a {type(graph).__name__}, "
                f"expected a Data, a Batch, a list of Data or a GraphTensor"
            )
        if any(is_adjacency(value) for _, value in graph) or graph.batch is not None:
            raise ValueError(
                "data has a sparse matrix or its own batch vector, which cannot be relabelled; "
                "pass a list of graphs with edge_index"
            )
    return SparseSample(graphs)


def permute(tensor: Tensor, permutation: Tensor, axes: int) -> Tensor:
    """Reorder each of the first ``axes`` axes."""
    for axis in range(axes):
        tensor = tensor.index_select(axis, permutation.to(tensor.device))
    return tensor


def _relabel(graph: Data, relabelling: Relabelling) -> Data:
    """PyG's own rules say which attributes hold node ids, and which run over nodes or edges."""
    new = copy(graph)
    for key, value in graph:
        if not isinstance(value, Tensor):
            continue
        axis = graph.__cat_dim__(key, value)
        nodes, edges = (ids.to(value.device) for ids in relabelling)
        if graph.is_edge_attr(key):
            value = value.index_select(axis, edges)
        elif graph.is_node_attr(key):
            value = value.index_select(axis, nodes)
        if not value.is_floating_point() and torch.as_tensor(graph.__inc__(key, value)).all():
            value = nodes.argsort()[value.long()].to(value.dtype)
        new[key] = value
    return new
