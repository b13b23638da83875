"""A batch that can be relabelled, taken apart, and handed to a function."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_univgnn._batch.adjacency import is_adjacency
from pyg_univgnn.nn import WithPairs
from pyg_univgnn.tensor import GraphTensor


class Relabelling(NamedTuple):
    """For one graph, the old id of each new node and edge."""

    nodes: Tensor
    edges: Tensor


@dataclass(frozen=True)
class Sample:
    """PyG's graphs."""

    graphs: list[Data]
    levels: dict[str, str | None] = field(default_factory=dict)
    """Whether each attribute runs over ``"node"`` or ``"edge"``."""
    follow_batch: list[str] | None = None

    @property
    def sizes(self) -> list[int]:
        return [graph.num_nodes for graph in self.graphs]

    @property
    def edge_counts(self) -> list[int]:
        return [graph.num_edges for graph in self.graphs]

    def alone(self, graph: int) -> "Sample":
        return replace(self, graphs=[self.graphs[graph]])

    def relabelled(self, relabellings: Sequence[Relabelling]) -> "Sample":
        return replace(self, graphs=list(map(self._relabel, self.graphs, relabellings)))

    def feed(self, function: Callable[..., Any]) -> Any:
        return _call(function, self.collate())

    def collate(self) -> Batch:
        return Batch.from_data_list(self.graphs, self.follow_batch)

    def _relabel(self, graph: Data, relabelling: Relabelling) -> Data:
        new, new_ids = copy(graph), relabelling.nodes.argsort()
        for key, value in graph:
            if level := self.levels[key]:
                ids = relabelling.nodes if level == "node" else relabelling.edges
                value = value.index_select(graph.__cat_dim__(key, value), ids.to(value.device))
            if _holds_node_ids(graph, key):
                value = torch.as_tensor(value)
                value = new_ids.to(value)[value.long()]
            new[key] = value
        return new


class DenseSample(Sample):
    """A ``GraphTensor``. Each graph has no edges, and its ``[n, ..., n, C]`` tensor as ``x``."""

    def feed(self, function: Callable[..., Any]) -> Any:
        return function(GraphTensor.from_list([graph.x for graph in self.graphs], self.sizes))

    def _relabel(self, graph: Data, relabelling: Relabelling) -> Data:
        x = permute(graph.x, relabelling.nodes, graph.x.dim() - 1)
        return Data(x, num_nodes=graph.num_nodes)


def read_sample(data: Any) -> Sample:
    if isinstance(data, GraphTensor):
        sized = zip(data.to_list(), data.sizes.tolist(), strict=True)
        return DenseSample([Data(x, num_nodes=n) for x, n in sized])
    graphs = data.to_data_list() if isinstance(data, Batch) else data
    is_collection = hasattr(graphs, "__len__") and not isinstance(graphs, Data)
    graphs = list(graphs) if is_collection else [graphs]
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
    keys = data.keys() if isinstance(data, Batch) else []
    follow_batch = [key for key in keys if f"{key}_batch" in keys and f"{key}_ptr" in keys]
    levels = {key: _level(graphs, key) for graph in graphs[:1] for key, _ in graph}
    sample = Sample(graphs, levels, follow_batch)
    if isinstance(data, Batch):
        _check_unchanged(data, sample.collate())
    return sample


def permute(tensor: Tensor, permutation: Tensor, axes: int) -> Tensor:
    """Return ``tensor`` with each of its first ``axes`` axes reordered."""
    for axis in range(axes):
        tensor = tensor.index_select(axis, permutation.to(tensor.device))
    return tensor


def _check_unchanged(data: Batch, rebuilt: Batch) -> None:
    """Raise an error if the batch was edited: ``to_data_list`` would cut it in the wrong places."""
    for key, value in data:
        again = rebuilt.get(key)
        if again is None or (isinstance(value, Tensor) and not _same(value, again)):
            raise ValueError(
                f"data.{key} was changed after the graphs were collated, so the batch cannot be "
                f"taken apart; make the change to each graph, and pass their list"
            )


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, 0, 0, equal_nan=True).all())


def _level(graphs: Sequence[Data], key: str) -> str | None:
    """Return what an attribute runs over, by all the graphs: in one, counts may agree by chance."""
    if not all(isinstance(graph[key], Tensor) and graph[key].dim() for graph in graphs):
        return None
    lengths = [graph[key].size(graph.__cat_dim__(key, graph[key]) or 0) for graph in graphs]
    counts = {"node": [g.num_nodes for g in graphs], "edge": [g.num_edges for g in graphs]}
    likeliest_first = ("edge", "node") if "edge" in key else ("node", "edge")
    return next((level for level in likeliest_first if counts[level] == lengths), None)


def _holds_node_ids(graph: Data, key: str) -> bool:
    """Whether an attribute holds integers that collation offsets, as it does node ids."""
    value = graph[key]
    is_integer = isinstance(value, int) or (
        isinstance(value, Tensor) and not value.is_floating_point()
    )
    return is_integer and bool(torch.as_tensor(graph.__inc__(key, value)).all())


def _call(function: Callable[..., Any], data: Batch) -> Any:
    """Return ``function`` of the attributes that it names, or of the whole batch."""
    known = dict.fromkeys(["x", "edge_attr", "edge_weight"]) | data.to_dict()
    known["batch_size"] = data.num_graphs
    uncompiled = getattr(function, "_orig_mod", function)
    further = []
    while isinstance(uncompiled, WithPairs):  # It takes the arguments of its convolution.
        further += ["edge_attr"] if uncompiled.edge_dim else []
        uncompiled = uncompiled.conv
    parameters = inspect.signature(getattr(uncompiled, "forward", uncompiled)).parameters.values()
    variadic = [p.kind for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    # PyG's users also call the whole batch `batch`.
    if len(required) == 1 and (required[0] not in known or required == ["batch"]):
        return function(data)
    names = [p.name for p in parameters if p.name in known]
    if not names or not set(required) <= set(names):
        raise TypeError(
            f"function takes ({', '.join(map(str, parameters))}), expected one batch or names "
            f"among {', '.join(known)}; wrap it, as in lambda data: model(data.x, data.edge_index)"
        )
    if inspect.Parameter.VAR_KEYWORD in variadic:
        names.append("batch")
    return function(**{name: known[name] for name in names + further})
