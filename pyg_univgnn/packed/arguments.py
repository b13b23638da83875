"""Checks of the tensors that come from the caller."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.cost import Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.packed.graphs import Graphs

NUMBERING_BYTES = 96
"""What ``Graphs`` takes for each node and each graph, while it sorts them."""


def check_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        convertible = isinstance(value, list | tuple) or hasattr(value, "__array__")
        fix = f"; pass torch.tensor({name})" if convertible else ""
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor{fix}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}, expected dense; pass {name}.to_dense()")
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
    return check_ids(name, check_tuples(name, value, order))


def check_tuples(name: str, value: Any, order: int | None) -> Tensor:
    """The part of :func:`check_index` that does not read the ids."""
    index = check_integers(name, value)
    if index.dim() != 2 or len(index) == 0 or order not in (None, len(index)):
        hint = f"; pass {name}.t()" if index.dim() == 2 and index.size(1) == order else ""
        raise ValueError(
            f"{name} has shape {list(index.shape)}, expected [{order or 'k'}, M]{hint}"
        )
    return index


def check_devices(name: str, first: Tensor, **others: Tensor | None) -> None:
    for other, tensor in others.items():
        if tensor is not None and tensor.device != first.device:
            raise ValueError(
                f"{other} is on {tensor.device}, but {name} is on {first.device}; "
                f"move them to one device"
            )


def check_within_graphs(name: str, index: Tensor, graphs: Graphs) -> None:
    """Every tuple of ``index`` must consist of existing nodes of one graph."""
    if id_bound(index) > len(graphs.batch):
        raise ValueError(
            f"{name} contains node {int(index.max())}, expected ids below the number of nodes, "
            f"{len(graphs.batch)}"
        )
    if len(graphs.sizes) == 1:
        return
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
    batch_size, num_nodes = check_counts(batch_size, num_nodes)
    if batch is None:
        if batch_size not in (None, 1):
            raise ValueError(f"batch_size is {batch_size} but batch is None; pass batch too")
        num_nodes = id_bound(index) if num_nodes is None else num_nodes
        _check_numbering(num_nodes, 1)
        batch, batch_size = index.new_zeros(num_nodes), 1
    batch = check_ids("batch", batch)
    check_devices(name, index, batch=batch)
    if batch.dim() != 1 or num_nodes not in (None, len(batch)):
        raise ValueError(
            f"batch has shape {list(batch.shape)}, expected "
            f"[{'num_nodes' if num_nodes is None else num_nodes}]: one graph id for each node"
        )
    needed = id_bound(batch)
    if batch_size is not None and batch_size < needed:
        raise ValueError(f"batch contains graph {needed - 1}, but batch_size is {batch_size}")
    batch_size = needed if batch_size is None else batch_size
    _check_numbering(len(batch), batch_size)
    graphs = Graphs.shared(batch, batch_size)
    check_within_graphs(name, index, graphs)
    return graphs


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


def check_counts(batch_size: Any, num_nodes: Any) -> tuple[int | None, int | None]:
    return (
        None if batch_size is None else check_count("batch_size", batch_size),
        None if num_nodes is None else check_count("num_nodes", num_nodes),
    )


def id_bound(ids: Tensor) -> int:
    return int(ids.max()) + 1 if ids.numel() else 0


def _check_numbering(num_nodes: int, batch_size: int) -> None:
    """An id that is really a key, such as a hash, stands for that many nodes or graphs."""
    check_cost(
        Cost(memory=NUMBERING_BYTES * (num_nodes + batch_size)),
        f"numbering {num_nodes} nodes in {batch_size} graphs",
        advice="number the nodes, and the graphs in batch, consecutively from 0",
    )
