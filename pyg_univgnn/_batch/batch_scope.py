"""Supply ``batch`` to layers whose container does not hand it on.

A checkpoint runs a layer again in the backward pass, perhaps after its block has ended. To find
that block, we note the serial numbers that autograd gave out during each one, and look up the
number of the node that is running. Torch has no public name for either, nor any other link from a
recomputation to its first run.
"""

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from threading import get_ident
from types import EllipsisType
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from pyg_univgnn._batch.arguments import check_integers
from pyg_univgnn._batch.tables import alike
from pyg_univgnn._batch.tracing import uncompiled

LEFT_OUT: Final = ...
"""The default of ``batch``. Unlike None, it does not say that the nodes are one graph."""

BatchVector = Tensor | EllipsisType | None

REMEMBERED_SCOPES = 128
"""The forward passes of one layer that can wait for their recomputation at the same time."""


class ScopedBatch(NamedTuple):
    batch: Tensor | None
    batch_size: int | None


class _Scope:
    """One ``using_batch`` block. Autograd numbers its nodes, so the block's own are a range."""

    def __init__(self, given: ScopedBatch, outer: "_Scope | None") -> None:
        self.given, self.outer, self.backward_pass = given, outer, _backward_pass()
        self.depth: int = 0 if outer is None else outer.depth + 1
        self.first_node, self.last_node = _next_node(), inf
        batch, batch_size = given
        # The caller may reuse their tensor before the backward pass.
        self.kept = ScopedBatch(None if batch is None else alike(batch.clone(), batch), batch_size)


class _Call(NamedTuple):
    """A call of a layer. Of several in a row in one block, or in none, only the first is kept."""

    scope: _Scope | None
    thread: int | None
    """None for a call during a backward pass."""
    next_node: int


_current: ContextVar[_Scope | None] = ContextVar("using_batch", default=None)
_calls: WeakKeyDictionary[object, deque[_Call]] = WeakKeyDictionary()
_compiling: list[ScopedBatch] = []
"""The blocks inside the code that ``torch.compile`` is tracing, which cannot read a ContextVar."""


@contextmanager
def using_batch(batch: Tensor | None, batch_size: int | None = None) -> Iterator[None]:
    """Give ``batch`` to every layer that is called without one inside this block.

    It is for containers that do not hand ``batch`` to their convolution, such as ``GPSConv``. An
    explicit ``batch`` wins. A layer that a checkpoint runs again gets the batch of its first run,
    so ``backward()`` may come after the block.

    Args:
        batch: Each node's graph, ``[N]``, or None to say that the nodes are one graph.
        batch_size: The number of graphs, if the last may have no nodes.

    >>> from torch_geometric.nn import DirGNNConv
    >>> from pyg_univgnn.nn import UniversalConv
    >>> conv = DirGNNConv(UniversalConv(4, 8))
    >>> with using_batch(torch.tensor([0, 0, 1, 1])):
    ...     conv(torch.randn(4, 4), torch.tensor([[0, 2], [1, 3]])).shape
    torch.Size([4, 8])
    """
    batch = None if batch is None else check_integers("the batch of using_batch", batch)
    if torch.compiler.is_dynamo_compiling():
        _compiling.append(ScopedBatch(batch, batch_size))
        try:
            yield
        finally:
            _compiling.pop()
        return
    scope = _enter(ScopedBatch(batch, batch_size))
    try:
        yield
    finally:
        _leave(scope)


def is_known() -> bool:
    """False in compiled code, which could later be called inside a block, unless it has its own."""
    return not torch.compiler.is_dynamo_compiling() or bool(_compiling)


def fill_in_batch(reader: object, batch: Any, batch_size: Any, num_nodes: int | None) -> Any:
    """``batch`` and ``batch_size``: the layer's own, or if it has no ``batch``, its block's."""
    if not (batch is None or batch is LEFT_OUT) or not is_known():
        return batch, batch_size
    scoped = _compiling[-1] if torch.compiler.is_dynamo_compiling() else _look_up(reader)
    if scoped is None:
        return batch, batch_size
    batch, size = scoped
    if batch is not None and num_nodes is not None and batch.shape != (num_nodes,):
        raise ValueError(
            f"the batch of using_batch has shape {list(batch.shape)}, expected [{num_nodes}]: one "
            f"graph id for each node. After pooling, enter using_batch again with the new batch"
        )
    return batch, size if batch_size is None else batch_size


def _look_up(reader: object) -> ScopedBatch | None:
    scope, backward_pass = _current.get(), _backward_pass()
    calls = _calls.setdefault(reader, deque(maxlen=REMEMBERED_SCOPES))
    if backward_pass >= 0 and (scope is None or scope.backward_pass != backward_pass):
        scope = _recall(list(calls))
        return None if scope is None else scope.kept
    call = _Call(scope, get_ident() if backward_pass < 0 else None, _next_node())
    if not calls or calls[-1][:2] != call[:2]:
        calls.append(call)
    return None if scope is None else scope.given


def _recall(calls: list[_Call]) -> _Scope | None:
    """The block that was open when the node that now recomputes the layer was made."""
    scopes, numbers = [call.scope for call in calls if call.scope is not None], _running_nodes()
    if not scopes or not numbers:
        return None
    if len({call.thread for call in calls} - {None}) > 1:
        raise _cannot_recall("it ran on several threads")  # Each numbers its own nodes.
    if len(calls) == REMEMBERED_SCOPES and numbers[-1] < calls[0].next_node:
        raise _cannot_recall(f"it has run in over {REMEMBERED_SCOPES} blocks since")
    for number in numbers:
        # Only the outermost node is from the forward pass. Recomputations made the others.
        around = [
            scope
            for scope in scopes
            if scope.first_node <= number < scope.last_node
            and (scope.backward_pass < 0) == (number == numbers[-1])
        ]
        if around:
            return max(around, key=lambda scope: scope.depth)
    return None


def _running_nodes() -> list[int]:
    """The running node of the backward pass, then the checkpoints that it is nested in."""
    nodes: list[Any] = [torch._C._current_autograd_node()]
    frame = inspect.currentframe()
    while frame:
        in_function = frame.f_globals.get("__name__") == BackwardCFunction.__module__
        if in_function and isinstance(frame.f_locals.get("self"), BackwardCFunction):
            nodes.append(frame.f_locals["self"])
        frame = frame.f_back
    return [node._sequence_nr() for node in nodes if node is not None]


def _cannot_recall(cause: str) -> ValueError:
    return ValueError(
        f"using_batch cannot tell which batch a layer had before a checkpoint recomputed it, "
        f"because {cause}. Pass batch to the layer, or enter using_batch inside the checkpoint"
    )


@uncompiled
def _enter(given: ScopedBatch) -> _Scope:
    scope = _Scope(given, _current.get())
    _current.set(scope)
    return scope


@uncompiled
def _leave(scope: _Scope) -> None:
    scope.last_node = _next_node()
    scope.given = scope.kept  # The caller's tensor would keep its tables alive.
    _current.set(scope.outer)


def _backward_pass() -> int:
    """The id of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def _next_node() -> int:
    return torch._C._autograd._get_sequence_nr()
