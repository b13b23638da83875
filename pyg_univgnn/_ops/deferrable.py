"""The calls that ``fused`` can put off, and the steps that stand for each.

A *rule* takes the scope and the arguments of one of torch's functions, and returns the deferred
result. It returns None for a case that the kernel does not have, or that is an error. Torch's own
function then runs, and so computes or reports it.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels.pointwise import has_global_hooks, if_unpatched, runs_like
from pyg_univgnn._ops.deferral import (
    Deferred,
    Rows,
    Scope,
    call_deferring,
    current_scope,
    is_argument,
    read,
)

Rule = Callable[..., Rows | None]


def apply(function: Callable[[Tensor], Tensor], rows: Rows) -> Rows:
    """``function(rows)``, deferred if possible. Any other function gets a real tensor."""
    if (scope := current_scope()) is None or not isinstance(rows, Tensor | Deferred):
        return function(read(rows))
    result = None
    if isinstance(function, nn.Module):
        kind = _stock_class(cast(type, type(function)))
        if kind and runs_like(function, kind) and not has_global_hooks():
            if isinstance(function, nn.Sequential):
                for module in function:
                    rows = apply(module, rows)
                return rows
            with scope.lock:
                result = _MODULE_RULES[kind](scope, rows, function)
    elif type(function) is partial:
        result = defer(function.func, *function.args, rows, **function.keywords)
    else:
        result = defer(function, rows)
    return function(read(rows)) if result is None else result


def apply_in_one_pass(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """``function(rows)`` as ``fused`` would run it, for rows that belong to no ``GraphTensor``."""
    return call_deferring(lambda: read(apply(function, rows)), (), {})


def defer(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Rows | None:
    """The deferred result of a function of torch's, or None if the caller has to call it."""
    if (scope := current_scope()) is None or (rule := _RULES.get(id(function))) is None:
        return None
    with scope.lock:
        return rule(scope, *args, **kwargs)


def defer_norm(
    rows: Rows, eps: float, pairs: Packing | None = None, summed: int = 0
) -> Deferred | None:
    """The deferred norm of each row, or of each graph if the rows are these ``pairs``; or None."""
    if (scope := current_scope()) is None:
        return None
    with scope.lock:
        if (pending := scope.pass_for([rows], 0)) is None:
            return None
        num_rows, width = rows.shape
        if pairs is None:
            return pending.add("row_norm", width, (pending.place_of(rows),), 0, eps)
        if num_rows != pairs.num_rows(2) or not pending.kernel.holds_graphs(pairs.layout, width):
            return None
        if pending.packing is not None and pending.packing.key is not pairs.key:
            return defer_norm(read(rows), eps, pairs, summed)  # The next pass takes it.
        pending.packing = pairs
        return pending.add("graph_norm", width, (pending.place_of(rows),), summed, eps)


def _linear(scope: Scope, input: Rows, weight: Any, bias: Any = None) -> Rows | None:
    if not is_argument(weight) or len(shape := weight.shape) != 2:
        return None
    if bias is not None and not (is_argument(bias) and bias.shape == shape[:1]):
        return None
    pending = scope.pass_for([input], shape[0])
    if pending is None or input.shape[1] != shape[1] or not pending.kernel.holds_weight(*shape):
        return None
    reads = pending.place_of(input), *pending.place_of_weights(weight, bias)
    return pending.add("matmul", shape[0], reads)


def _activation(
    name: str, scope: Scope, input: Rows, inplace: bool = False, **others: Any
) -> Rows | None:
    if others or (pending := scope.pass_for([input], 0)) is None:
        return None
    if not inplace:
        return pending.add(name, input.shape[1], (pending.place_of(input),))
    if isinstance(input, Deferred) and input.tensor is None:
        input.place = pending.add(name, input.shape[1], (input.place,)).place
        return input
    return None


def _arithmetic(name: str, scope: Scope, *operands: Any, **others: Any) -> Rows | None:
    """A sum or a product. A number, a ``[C]`` vector or one channel is expanded to fit."""
    matrices = [rows for rows in operands if len(getattr(rows, "shape", ())) == 2]
    if others or len(operands) != 2 or not matrices:
        return None
    shape = max([rows.shape for rows in matrices], key=operator.itemgetter(1))
    expanded = [_expanded(operand, shape) for operand in operands]
    if any(rows is None for rows in expanded) or not (pending := scope.pass_for(expanded, 0)):
        return None
    return pending.add(name, shape[1], tuple(map(pending.place_of, expanded)))


def _expanded(operand: Any, shape: Sequence[int]) -> Any:
    if isinstance(operand, float | int):
        return torch.scalar_tensor(operand, dtype=torch.float32, device="cpu").expand(*shape)
    if isinstance(operand, Deferred) and operand.shape[1] == 1 != shape[1]:
        operand = read(operand) if operand.tensor is None else operand.tensor
    if getattr(operand, "shape", None) == shape:
        return operand
    fits = is_argument(operand) and operand.shape in ((), shape[1:], (shape[0], 1))
    if not fits:
        return None
    # An inference tensor would not show that it has been overwritten before the pass runs.
    return (operand.clone() if operand.is_inference() else operand).expand(*shape)


def _layer_norm(
    scope: Scope,
    input: Rows,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Rows | None:
    shape, terms = tuple(input.shape[1:]), {"mul": weight, "add": bias}
    if normalized_shape not in (shape, list(shape)) or isinstance(eps, Tensor) or not eps >= 0:
        return None
    if not all(v is None or (is_argument(v) and v.shape == shape) for v in terms.values()):
        return None
    rows: Rows | None = defer_norm(input, eps)
    for name, vector in terms.items():
        if rows is not None and vector is not None:
            rows = _arithmetic(name, scope, rows, vector)
    return rows


def _dropout(
    scope: Scope, input: Rows, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Rows | None:
    """Only one that drops nothing. Random numbers are always drawn by torch, and at once."""
    return input if p == 0 or (0 < p <= 1 and not training) else None


_SPELLINGS: list[tuple[Rule, list[Any]]] = [
    (_linear, [functional.linear]),
    (_layer_norm, [functional.layer_norm]),
    (_dropout, [functional.dropout]),
    (partial(_activation, "relu"), [torch.relu, Tensor.relu, functional.relu]),
    (partial(_activation, "sigmoid"), [torch.sigmoid, Tensor.sigmoid, functional.sigmoid]),
    (partial(_activation, "tanh"), [torch.tanh, Tensor.tanh, functional.tanh]),
    (partial(_activation, "silu"), [functional.silu]),
    (partial(_arithmetic, "add"), [operator.add, torch.add, Tensor.add]),
    (partial(_arithmetic, "mul"), [operator.mul, torch.mul, Tensor.mul]),
]
_RULES = {id(f): rule for rule, functions in _SPELLINGS for f in functions if if_unpatched(f)}
"""By the id of the function, as a user's callable need not be hashable."""

_MODULE_RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: lambda scope, rows, module: _linear(scope, rows, module.weight, module.bias),
    nn.ReLU: lambda scope, rows, module: _activation("relu", scope, rows, module.inplace),
    nn.SiLU: lambda scope, rows, module: _activation("silu", scope, rows, module.inplace),
    nn.Sigmoid: lambda scope, rows, module: _activation("sigmoid", scope, rows),
    nn.Tanh: lambda scope, rows, module: _activation("tanh", scope, rows),
    nn.LayerNorm: lambda scope, rows, module: _layer_norm(
        scope, rows, module.normalized_shape, module.weight, module.bias, module.eps
    ),
    nn.Dropout: lambda scope, rows, module: _dropout(scope, rows, module.p, module.training),
    nn.Identity: lambda scope, rows, module: rows,
}


@cache
def _stock_class(kind: type) -> type[nn.Module] | None:
    """The class of torch's, among those that can be deferred, from which this one derives.

    A parametrisation gives a module a class of its own, whose weight is a property. A rule must not
    read that, since it may run arbitrary code.
    """
    if hasattr(kind, "weight") or hasattr(kind, "bias"):
        return None
    return next((base for base in kind.__mro__ if base in (*_MODULE_RULES, nn.Sequential)), None)
