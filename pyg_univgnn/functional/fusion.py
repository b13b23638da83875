"""``fused``, which runs the row-wise steps of a function in few passes over the entries."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, overload

from pyg_univgnn._batch.tracing import Function
from pyg_univgnn._ops.deferral import call_deferring

Result = TypeVar("Result")


@overload
def fused(function: Function, /) -> Function: ...
@overload
def fused(function: Callable[..., Result], first: Any, /, *args: Any, **kwargs: Any) -> Result: ...
def fused(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """``function(*args, **kwargs)``, with the same result up to rounding, but faster on a CPU.

    With no further arguments it returns the fused function, so ``@fused`` decorates one.

    The function runs once, and may contain anything. Its steps on ``GraphTensor``s that are linear
    maps, norms, ReLU, SiLU, sigmoid, tanh, ``+`` or ``*`` wait until something reads ``values``, as
    every other operator does. They then run in one pass, and their gradients in another.

    >>> lin = torch.nn.Linear(16, 16)
    >>> @fused
    ... def update(x):
    ...     a = lin(x).relu()
    ...     return x + lin(a @ a)
    >>> update(GraphTensor.from_list([torch.randn(3, 3, 16)]))
    GraphTensor(order=2, graphs=1, nodes=3, channels=16)
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}, expected a callable")
    if args or kwargs:
        return call_deferring(function, args, kwargs)

    @wraps(function, updated=())
    def fused_function(*args: Any, **kwargs: Any) -> Any:
        return call_deferring(function, args, kwargs)

    return fused_function
