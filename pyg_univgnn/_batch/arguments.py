"""Check the tensors that come from the caller, whose ``name`` each error repeats.

A check that returns a tensor returns it in the form that the rest of the package expects.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import Mirror, ids_of
from pyg_univgnn._batch.tracing import is_symbolic, is_traced
from pyg_univgnn._batch.transfer import Ids

NUMBERING_BYTES = 96
"""The memory that ``Graphs`` takes for each node and each graph, while it sorts them."""

ISOLATED_NODE_BYTES = 256
"""The least memory that a node takes on local pairs, with its numbering."""


def refuse_proxy_input(name: str, value: object) -> None:
    if isinstance(value, Proxy):
        raise TypeError(
            f"{name} is being traced by torch.fx, as in to_hetero, which cannot follow a "
            f"GraphTensor. Build and use that inside a subclass of MessagePassing, and give "
            f"to_hetero a module of your own that calls it; give torch.fx a Tracer whose "
            f"is_leaf_module is true of it"
        )


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        refuse_proxy_input(name, value)
        raise TypeError(
            f"{name} is a {type(value).__name__}, expected a torch.Tensor{_conversion(name, value)}"
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}, expected dense; pass {name}.to_dense()")
    return value


def _conversion(name: str, value: object) -> str:
    """Return the advice on how to make a tensor of ``value``, if there is any."""
    if not isinstance(value, list | tuple):
        return f"; pass torch.tensor(numpy.array({name}))" if hasattr(value, "__array__") else ""
    if value and all(isinstance(item, Tensor) for item in value):
        return f"; pass torch.stack({name})" if len({item.shape for item in value}) == 1 else ""
    of_arrays = any(hasattr(item, "__array__") for item in value)
    return f"; pass torch.tensor({f'numpy.array({name})' if of_arrays else name})"


def check_real(name: str, value: object) -> Tensor:
    tensor = check_tensor(name, value)
    if tensor.is_complex():
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected real numbers")
    return tensor


def as_floating(features: Tensor) -> Tensor:
    return features if features.is_floating_point() else features.to(torch.get_default_dtype())


def check_features(
    name: str, value: object, rows: int | None, row_name: str, stacked: bool = False
) -> Tensor:
    """Return ``[rows, channels]``, with leading axes if ``stacked``. A vector is one channel."""
    tensor = check_real(name, value)
    features = tensor.unsqueeze(1) if tensor.dim() == 1 else tensor
    has_rows = features.dim() == 2 or (stacked and features.dim() > 2)
    if not has_rows or rows not in (None, features.size(-2)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, "
            f"expected [{'rows' if rows is None else rows}, channels]: one row for each {row_name}"
        )
    return features


def check_width(name: str, features: Tensor, option: str, width: int) -> None:
    if (channels := features.size(-1)) != width:
        found = f"has {channels} channels" if channels else "is missing or empty"
        raise ValueError(
            f"{name} {found}, expected {width} channels; "
            f"change {name}, or build the module with {option}={channels}"
        )


def check_integers(name: str, value: object) -> Tensor:
    ids = check_tensor(name, value)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {ids.dtype}, expected integers; pass {name}.long()")
    # PyG's EdgeIndex and Index wrap a plain tensor.
    return ids.as_tensor() if hasattr(ids, "as_tensor") else ids


def check_ids(name: str, value: object) -> Tensor:
    """Return non-negative integers as a plain int64 tensor."""
    ids = check_integers(name, value)
    check_natural(name, ids_of(ids))
    return ids.long()


def check_natural(name: str, ids: Ids) -> None:
    if ids.size and ids.min() < 0:
        raise ValueError(f"{name} contains {ids.min()}, expected no negative values")


def check_index(name: str, value: object, order: int | None) -> Tensor:
    """Return tuples of node ids as ``[order, M]``. If ``order`` is None, any from 1 on will do."""
    return check_ids(name, check_tuples(name, value, order))


def check_tuples(name: str, value: object, order: int | None) -> Tensor:
    """Return the same, without reading the ids."""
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


def check_same_graphs(first: Graphs, other: Graphs, names: str = "the operands") -> None:
    if first.batch is other.batch:
        return
    check_devices("the first operand", first.batch, another=other.batch)
    message = f"{names} are on different graphs, expected equal batch and batch_size"
    if is_symbolic():  # Compiled code makes these checks each time that it runs.
        torch._check(first.batch_size == other.batch_size)
        torch._assert_async((first.batch == other.batch).all(), message)
    elif first != other:
        raise ValueError(message)


def check_same_support(first: Support | None, other: Support | None) -> None:
    if first is None or other is None:
        if first is not other:
            raise ValueError(
                "the operands mix local and dense pairs; pass local.to_dense(), or keep the dense "
                "one on the local pairs with local.with_values(dense.at(local.support()[0]))"
            )
        return
    if first.pairs is other.pairs:
        return
    message = (
        "the operands keep different local pairs or distances, expected equal edges, hops and "
        "max_degree"
    )
    if is_symbolic():
        torch._check(first.num_rows(2) == other.num_rows(2))
        torch._assert_async((first.pairs == other.pairs).all(), message)
    elif first != other:
        raise ValueError(message)


def require(condition: Tensor, message: str) -> None:
    """Raise an error unless ``condition`` holds: in compiled code, each time that it runs."""
    if is_symbolic():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def common_width(widths: Sequence[int]) -> int:
    """Return the channels of a result, to which operands of one channel broadcast."""
    wide = [width for width in widths if width != 1]
    if any(width != wide[0] for width in wide):
        raise ValueError(f"the operands have {list(widths)} channels, expected equally many, or 1")
    return wide[0] if wide else 1


def check_within_graphs(name: str, index: Ids, batch: Ids, batch_size: int) -> None:
    """Raise an error unless each tuple of ``index`` consists of existing nodes of one graph."""
    if _bound(index) > len(batch):
        raise ValueError(
            f"{name} contains node {index.max()}, expected ids below the number of nodes, "
            f"{len(batch)}"
        )
    if batch_size == 1:
        return
    graph_ids = batch.take(index)  # [k, M]
    if (crossing := graph_ids[1:] != graph_ids[0]).any():
        column = crossing.any(0).argmax()
        raise ValueError(
            f"{name}[:, {column}] joins nodes {index[:, column].tolist()}, which batch puts in "
            f"graphs {graph_ids[:, column].tolist()}; expected nodes of one graph"
        )


def check_graphs(
    name: str,
    index: Ids,
    batch: Mirror | None,
    batch_size: int | None,
    num_nodes: int | None,
    dense: bool = False,
) -> tuple[Mirror, int]:
    """Return ``batch`` and ``batch_size``, filled in. With no ``batch`` there is one graph."""
    check_natural(name, index)
    if batch is None:
        if batch_size not in (None, 1):
            raise ValueError(f"batch_size is {batch_size} but batch is None; pass batch too")
        num_nodes = implied_nodes(name, index, dense) if num_nodes is None else num_nodes
        _check_numbering(num_nodes, 1)
        batch, batch_size = Mirror(np.zeros(num_nodes, np.int64), {}), 1
    else:
        check_natural("batch", batch.ids)
        if batch.ids.ndim != 1 or num_nodes not in (None, len(batch.ids)):
            raise ValueError(
                f"batch has shape {list(batch.ids.shape)}, expected "
                f"[{'num_nodes' if num_nodes is None else num_nodes}]: one graph id for each node"
            )
        needed = _bound(batch.ids)
        if batch_size is not None and batch_size < needed:
            raise ValueError(f"batch contains graph {needed - 1}, but batch_size is {batch_size}")
        batch_size = needed if batch_size is None else batch_size
        _check_numbering(len(batch.ids), batch_size)
    check_within_graphs(name, index, batch.ids, batch_size)
    return batch, batch_size


def check_dense_list(tensors: Sequence[Any], sizes: Any) -> tuple[int, Tensor]:
    """Return the order and the sizes of a list of ``[n, ..., n, C]`` tensors."""
    if len(tensors) == 0:
        raise ValueError("tensors is empty, expected one tensor for each graph")
    first = check_real("tensors[0]", tensors[0])
    if first.dim() == 0:
        raise ValueError("tensors[0] is a scalar, expected [n, ..., n, channels]")
    order = first.dim() - 1
    if sizes is not None:
        sizes = check_ids("sizes", torch.as_tensor(sizes, device=first.device))
        if sizes.shape != (len(tensors),):
            raise ValueError(f"sizes has shape {list(sizes.shape)}, expected [{len(tensors)}]")
    elif order == 0:
        raise ValueError("tensors of order 0 do not show their number of nodes; pass sizes")
    stated = None if sizes is None else sizes.tolist()
    for place, tensor in enumerate(tensors):
        shape = list(check_real(f"tensors[{place}]", tensor).shape)
        expected = (shape[:1] if stated is None else [stated[place]]) * order + [first.size(-1)]
        if shape != expected:
            raise ValueError(
                f"tensors[{place}] has shape {shape}, expected {expected}: {order} axes of the "
                f"graph's size{'' if stated is None else ' in sizes'}, then channels"
            )
    if sizes is None:
        sizes = torch.tensor([len(tensor) for tensor in tensors], device=first.device)
    return order, sizes


def check_padded(dense: object, mask: object) -> int:
    """Return the order of a padded ``[B, n, ..., n, C]`` tensor."""
    dense, mask = check_real("dense", dense), check_tensor("mask", mask)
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


def check_numbered(sizes: Tensor, batch: object) -> Graphs:
    """Return graphs of these sizes, with their nodes numbered as in ``batch``, or else in turn."""
    if batch is None:
        return Graphs.shared(torch.repeat_interleave(sizes), len(sizes)).marked(len(sizes) == 1)
    batch = check_ids("batch", batch)
    check_devices("the tensor", sizes, batch=batch)
    fits = batch.dim() == 1 and id_bound(batch) <= len(sizes)
    if not fits or not torch.bincount(batch, minlength=len(sizes)).equal(sizes):
        raise ValueError(
            f"batch does not describe these {len(sizes)} graphs of {int(sizes.sum())} nodes in "
            f"all; expected a vector that holds each graph's id once for each of its nodes"
        )
    return Graphs.shared(batch, len(sizes))


def check_counts(batch_size: object, num_nodes: object) -> tuple[int | None, int | None]:
    return _check_size("batch_size", batch_size), _check_size("num_nodes", num_nodes)


def _check_size(name: str, value: object) -> Any:
    # Converting a traced size would fix it, so the operator that it goes to checks it instead.
    if value is None or (isinstance(value, int | torch.SymInt) and is_traced()):
        return value
    return check_count(name, value)


def id_bound(ids: Tensor) -> int:
    """Return one more than the highest id, or 0 if there is none."""
    return _bound(ids_of(ids))


def _bound(ids: Ids) -> int:
    return int(ids.max()) + 1 if ids.size else 0


def implied_nodes(name: str, index: Ids, dense: bool) -> int:
    """Return the number of nodes, going by the highest id.

    If the ids have gaps, numbering the nodes would take longer than reading the input did. So the
    least that they could cost is checked first, which is a byte for each tuple if ``dense``.
    """
    if (num_nodes := _bound(index)) > index.size:
        num_tuples = num_nodes ** len(index) if dense else 0
        check_cost(
            Cost(memory=max(num_tuples, ISOLATED_NODE_BYTES * num_nodes)),
            f"a {'dense' if dense else 'local'} tensor of order {len(index)} on {num_nodes} nodes",
            advice=f"number the nodes in {name} consecutively from 0",
        )
    return num_nodes


def _check_numbering(num_nodes: int, batch_size: int) -> None:
    """Refuse a huge id, such as a hash, which would stand for that many nodes or graphs."""
    check_cost(
        Cost(memory=NUMBERING_BYTES * (num_nodes + batch_size)),
        f"numbering {num_nodes} nodes in {batch_size} graphs",
        advice="number the nodes, and the graphs in batch, consecutively from 0",
    )
