"""How torch's tools take a ``GraphTensor`` apart, and put it together again."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import GetAttrKey, register_pytree_node  # It has no public name.

from pyg_univgnn._batch.graphs import Graphs, Numbering
from pyg_univgnn._batch.support import Support

Class = TypeVar("Class", bound=type)


def as_pytree(cls: Class) -> Class:
    """Return the class ``GraphTensor``, registered. It cannot be imported from here."""
    register_pytree_node(
        cls,
        _flatten,
        lambda leaves, context: _unflatten(cls, leaves, context),
        serialized_type_name="pyg_univgnn.GraphTensor",
        flatten_with_keys_fn=_flatten_with_keys,
    )
    return cls


def _flatten(tensor: Any) -> tuple[list[Any], Any]:
    """Return the leaves and the context. As a rule, the one leaf is ``values``."""
    graphs, support = tensor._graphs, tensor._support
    if type(graphs.key) is Tensor:
        return [tensor.values], (tensor.order, graphs, support)
    # The tensors are torch.export's fakes, and its program must compute the output's tables too.
    local = [] if support is None else [support.pairs, support.nodes]
    return [tensor.values, *graphs.numbering, *local], [tensor.order, tensor.hops]


def _flatten_with_keys(tensor: Any) -> tuple[list[tuple[Any, Any]], Any]:
    leaves, context = _flatten(tensor)
    keys = map(GetAttrKey, ["values", *Numbering._fields, "local_pairs", "local_nodes"])
    return list(zip(keys, leaves, strict=False)), context


def _unflatten(build: Callable[..., Any], leaves: Any, context: Any) -> Any:
    values, *tables = leaves
    if not tables:
        return build(context[0], values, *context[1:])
    (order, hops), graphs = context, Graphs(Numbering(*tables[: len(Numbering._fields)]))
    support = None if hops is None else Support(tables[-2], tables[-1], hops)
    return build(order, values, graphs, support)
