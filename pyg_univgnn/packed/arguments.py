"""The one place where tensors from the caller are checked and tidied."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.packed.graphs import Edges, Graphs
from pyg_univgnn.packed.tables import Latest, table

_LIBRARIES = "pyg_univgnn", "torch", "torch_geometric"
_latest_edges: Latest[Edges] = Latest()


@dataclass(frozen=True)
class SparseBatch:
    """PyG's arguments after checking. Absent features have no columns."""

    edges: Edges
    x: Tensor
    edge_weight: Tensor
    edge_attr: Tensor

    @property
    def graphs(self) -> Graphs:
        return self.edges.graphs


def check_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}, expected a dense tensor")
    return value


def check_floating(name: str, value: Any) -> Tensor:
    tensor = check_tensor(name, value)
    if not tensor.is_floating_point():
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, expected floating point; "
            f"embed or one-hot encode categories, or pass {name}.float()"
        )
    return tensor


def check_features(name: str, value: Any, rows: int | None, row_name: str) -> Tensor:
    """Floating-point features as a matrix; a vector is one channel."""
    features = check_floating(name, value)
    if features.dim() not in (1, 2) or (rows is not None and len(features) != rows):
        count = "rows" if rows is None else rows
        raise ValueError(
            f"{name} has shape {list(features.shape)}, "
            f"expected [{count}, channels]: one row for each {row_name}"
        )
    return features.unsqueeze(1) if features.dim() == 1 else features


def check_width(name: str, features: Tensor, option: str, width: int) -> None:
    if features.size(1) != width:
        found = f"has {features.size(1)} channels" if features.size(1) else "is missing or empty"
        raise ValueError(
            f"{name} {found}, expected {width} channels; "
            f"change {name}, or build the module with {option}={features.size(1)}"
        )


def check_integers(name: str, value: Any) -> Tensor:
    ids = check_tensor(name, value)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {ids.dtype}, expected integers; pass {name}.long()")
    # PyG's EdgeIndex and Index wrap a plain tensor.
    return ids.as_tensor() if hasattr(ids, "as_tensor") else ids


def check_ids(name: str, value: Any) -> Tensor:
    """Non-negative integers, as a plain int64 tensor."""
    ids = check_integers(name, value).long()
    if ids.numel() and ids.min() < 0:
        raise ValueError(f"{name} contains {int(ids.min())}, expected no negative values")
    return ids


def check_index(name: str, value: Any, order: int | None) -> Tensor:
    """Tuples of node ids as ``[order, M]``; any positive order if that is None."""
    index = check_ids(name, value)
    if index.dim() != 2 or len(index) == 0 or order not in (None, len(index)):
        hint = f"; pass {name}.t()" if index.dim() == 2 and index.size(1) == order else ""
        raise ValueError(
            f"{name} has shape {list(index.shape)}, expected [{order or 'k'}, M]{hint}"
        )
    return index


def check_within_graphs(name: str, index: Tensor, graphs: Graphs) -> None:
    """Every tuple of ``index`` must consist of existing nodes of one graph."""
    if _id_bound(index) > len(graphs.batch):
        raise ValueError(
            f"{name} contains node {int(index.max())}, expected ids below the number of nodes, "
            f"{len(graphs.batch)}"
        )
    owners = graphs.batch[index]
    crossing = (owners != owners[0]).any(0)
    if crossing.any():
        column = int(crossing.nonzero()[0])
        raise ValueError(
            f"{name}[:, {column}] joins nodes {index[:, column].tolist()}, which batch puts in "
            f"graphs {owners[:, column].tolist()}; expected nodes of one graph"
        )


def check_graphs(
    name: str, index: Tensor, batch: Any, batch_size: int | None, num_nodes: int | None
) -> Graphs:
    """The graphs that ``batch`` describes, all the nodes being one graph if it is None."""
    batch_size, num_nodes = _check_counts(batch_size, num_nodes)
    if batch is None:
        if batch_size not in (None, 1):
            raise ValueError(f"batch_size is {batch_size} but batch is None; pass batch too")
        batch, batch_size = index.new_zeros(_id_bound(index) if num_nodes is None else num_nodes), 1
    batch = check_ids("batch", batch)
    if batch.dim() != 1 or num_nodes not in (None, len(batch)):
        raise ValueError(
            f"batch has shape {list(batch.shape)}, expected "
            f"[{'num_nodes' if num_nodes is None else num_nodes}]: one graph id for each node"
        )
    needed = _id_bound(batch)
    if batch_size is not None and batch_size < needed:
        raise ValueError(f"batch contains graph {needed - 1}, but batch_size is {batch_size}")
    graphs = Graphs.shared(batch, needed if batch_size is None else batch_size)
    check_within_graphs(name, index, graphs)
    return graphs


def check_edges(
    edge_index: Any, batch: Any, batch_size: int | None, num_nodes: int | None
) -> Edges:
    """Only the first layer to see a batch reads its ids, which makes a GPU wait."""
    tensors = [check_integers("edge_index", edge_index)]
    if batch is not None:
        tensors.append(check_integers("batch", batch))

    def build() -> Edges:
        index = check_index("edge_index", edge_index, 2)
        return Edges(index, check_graphs("edge_index", index, batch, batch_size, num_nodes))

    return _latest_edges.get(tensors, _check_counts(batch_size, num_nodes), build)


def check_pyg(
    x: Any,
    edge_index: Any,
    edge_weight: Any,
    edge_attr: Any,
    batch: Any,
    batch_size: int | None,
    *,
    num_nodes: int | None = None,
    dtype: torch.dtype | None = None,
) -> SparseBatch:
    """Check PyG's arguments. Features are cast to ``dtype``, by default the widest among them."""
    if isinstance(x, tuple):
        raise TypeError("x is a tuple, expected one tensor: bipartite graphs are not supported")
    if x is not None:
        x = check_features("x", x, num_nodes, "node")
        num_nodes = len(x)
    edges = check_edges(edge_index, batch, batch_size, num_nodes)
    graphs, num_edges = edges.graphs, edges.index.size(1)
    if batch is None:
        _refuse_misplaced_batch("edge_attr", edge_attr, graphs)
        _refuse_misplaced_batch("edge_weight", edge_weight, graphs)
    if edge_attr is not None:
        edge_attr = check_features("edge_attr", edge_attr, num_edges, "edge")
    if edge_weight is not None:
        edge_weight = check_tensor("edge_weight", edge_weight)
        if edge_weight.is_complex() or edge_weight.shape not in ((num_edges,), (num_edges, 1)):
            raise ValueError(
                f"edge_weight is {edge_weight.dtype} of shape {list(edge_weight.shape)}, expected "
                f"[{num_edges}]: one real number for each edge; pass features as edge_attr="
            )
    if batch is None and _looks_collated(edges):
        warnings.warn(
            "batch is None, so all nodes are treated as one graph, but edge_index looks like "
            "several collated graphs. Pass batch=data.batch, or a batch of zeros for one graph.",
            stacklevel=_callers_level(),
        )
    dtype = dtype or _widest_float([x, edge_attr, edge_weight])

    def tidy(features: Tensor | None, *shape: int) -> Tensor:
        if features is None:
            return torch.ones(shape, dtype=dtype, device=edges.index.device)
        return features.to(dtype)

    return SparseBatch(
        edges,
        tidy(x, len(graphs.batch), 0),
        tidy(edge_weight, num_edges).reshape(num_edges),
        tidy(edge_attr, num_edges, 0),
    )


def check_widths(inputs: SparseBatch, in_channels: int, edge_dim: int | None) -> None:
    if inputs.edge_attr.size(1) == 1 and not edge_dim:
        raise ValueError(
            "edge_attr has 1 channel, expected none; pass it as edge_weight= if it holds weights, "
            "or build the module with edge_dim=1"
        )
    check_width("x", inputs.x, "in_channels", in_channels)
    check_width("edge_attr", inputs.edge_attr, "edge_dim", edge_dim or 0)


def check_dense_list(tensors: Sequence[Any], sizes: Any) -> tuple[int, Tensor]:
    """The order and sizes of a list of ``[n, ..., n, C]`` tensors."""
    if len(tensors) == 0:
        raise ValueError("tensors is empty, expected one tensor for each graph")
    first = check_floating("tensors[0]", tensors[0])
    if first.dim() == 0:
        raise ValueError("tensors[0] is a scalar, expected [n, ..., n, channels]")
    order = first.dim() - 1
    if sizes is not None:
        sizes = check_ids("sizes", torch.as_tensor(sizes, device=first.device))
        if sizes.shape != (len(tensors),):
            raise ValueError(f"sizes has shape {list(sizes.shape)}, expected [{len(tensors)}]")
    elif order == 0:
        raise ValueError("tensors of order 0 do not show their number of nodes; pass sizes")
    found = None if sizes is None else sizes.tolist()
    for place, tensor in enumerate(tensors):
        shape = list(check_floating(f"tensors[{place}]", tensor).shape)
        expected = (shape[:1] if found is None else [found[place]]) * order + [first.size(-1)]
        if shape != expected:
            raise ValueError(
                f"tensors[{place}] has shape {shape}, expected {expected}: {order} axes of the "
                f"graph's size{'' if found is None else ' in sizes'}, then channels"
            )
    if sizes is None:
        sizes = torch.tensor([len(tensor) for tensor in tensors], device=first.device)
    return order, sizes


def check_padded(dense: Any, mask: Any) -> int:
    """The order of a padded ``[B, n, ..., n, C]`` tensor."""
    dense, mask = check_floating("dense", dense), check_tensor("mask", mask)
    if mask.dtype != torch.bool or mask.dim() != 2:
        raise ValueError(
            f"mask is {mask.dtype} of shape {list(mask.shape)}, expected torch.bool of shape [B, n]"
        )
    order = dense.dim() - 2
    graphs, slots = mask.shape
    if list(dense.shape[:-1]) != [graphs] + [slots] * order:
        raise ValueError(
            f"dense has shape {list(dense.shape)}, expected "
            f"[{graphs}, {slots}, ..., {slots}, channels] to match mask"
        )
    return order


def _check_counts(batch_size: Any, num_nodes: Any) -> tuple[int | None, int | None]:
    return (
        None if batch_size is None else check_count("batch_size", batch_size),
        None if num_nodes is None else check_count("num_nodes", num_nodes),
    )


def _id_bound(ids: Tensor) -> int:
    return int(ids.max()) + 1 if ids.numel() else 0


def _widest_float(tensors: Sequence[Tensor | None]) -> torch.dtype:
    dtypes = [each.dtype for each in tensors if each is not None and each.is_floating_point()]
    return reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])


def _refuse_misplaced_batch(name: str, value: Any, graphs: Graphs) -> None:
    if (
        isinstance(value, Tensor)
        and not value.is_floating_point()
        and value.shape == graphs.batch.shape
    ):
        raise TypeError(
            f"{name} holds one integer for each node, as batch does; "
            f"pass batch=batch by keyword, or {name}.float() if it does describe the edges"
        )


@table
def _looks_collated(edges: Edges) -> bool:
    """Whether the node ids fall into several runs with edges inside and none between."""
    num_nodes = len(edges.graphs.batch)
    low, high = edges.index.aminmax(dim=0)
    opened = torch.bincount(low, minlength=num_nodes) - torch.bincount(high, minlength=num_nodes)
    spanned = opened.cumsum(0) > 0
    return int((spanned[:-1] & ~spanned[1:]).sum()) > 1


def _callers_level() -> int:
    """The ``stacklevel`` of the first frame that is neither in this package nor in its hosts."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    return level
