"""Supply ``batch`` to layers whose container does not hand it on."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from math import inf
from threading import get_ident
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from pyg_univgnn.packed.arguments import check_integers
from pyg_univgnn.packed.tables import uncompiled

REMEMBERED_SCOPES = 128
"""The forward passes of one layer that can wait for their recomputation at the same time."""


class ScopedBatch(NamedTuple):
    batch: Tensor | None = None
    batch_size: int | None = None


class _Scope:
    """One ``using_batch`` block. Autograd numbers its nodes, so the block's form a range."""

    def __init__(self, given: ScopedBatch) -> None:
        self.given, self.thread, self.backward_pass = given, get_ident(), _backward_pass()
        self.first_node, self.last_node = _next_node(), inf

    @cached_property
    def kept(self) -> ScopedBatch:
        """A copy, since the caller may reuse the tensor before the backward pass."""
        batch, batch_size = self.given
        return ScopedBatch(None if batch is None else batch.clone(), batch_size)


_current: ContextVar[_Scope | None] = ContextVar("using_batch", default=None)
_history: WeakKeyDictionary[object, deque[tuple[_Scope, ScopedBatch]]] = WeakKeyDictionary()
_ran_unscoped: WeakSet[object] = WeakSet()


@contextmanager
def using_batch(batch: Tensor | None, batch_size: int | None = None) -> Iterator[None]:
    """Give ``batch`` to every layer that is called without one inside this block.

    It is for containers that do not hand ``batch`` to their convolution, such as ``GPSConv``. An
    explicit ``batch`` wins. A layer that a checkpoint runs again gets the batch of its first run,
    so ``backward()`` may come after the block.

    >>> from torch_geometric.nn import DirGNNConv
    >>> from pyg_univgnn.nn import UniversalConv
    >>> conv = DirGNNConv(UniversalConv(4, 8))
    >>> with using_batch(torch.tensor([0, 0, 1, 1])):
    ...     conv(torch.randn(4, 4), torch.tensor([[0, 2], [1, 3]])).shape
    torch.Size([4, 8])
    """
    scope, outer = _enter(batch, batch_size)
    try:
        yield
    finally:
        _leave(scope, outer)


def scoped_batch(reader: object) -> ScopedBatch:
    """What ``using_batch`` holds for a layer that was given no ``batch``."""
    scope, backward_pass = _current.get(), _backward_pass()
    if backward_pass >= 0 and (scope is None or scope.backward_pass != backward_pass):
        return _recall(reader)
    if scope is None:
        _ran_unscoped.add(reader)
        return ScopedBatch()
    history = _history.setdefault(reader, deque(maxlen=REMEMBERED_SCOPES))
    if not history or history[-1][0] is not scope:
        history.append((scope, scope.kept))
    return scope.given


def _recall(reader: object) -> ScopedBatch:
    """The batch that was in force when the running node of the backward pass was made."""
    history, node = list(_history.get(reader, ())), torch._C._current_autograd_node()
    if not history or node is None:
        return ScopedBatch()
    number = node._sequence_nr()
    # Each thread numbers its own nodes, and only an accelerator runs them on another.
    own = [(scope, kept) for scope, kept in history if scope.thread == get_ident()]
    for scope, kept in reversed(own or history):
        if scope.first_node <= number < scope.last_node:
            return kept
    forgotten = len(history) == REMEMBERED_SCOPES and number < history[0][0].first_node
    if forgotten or reader not in _ran_unscoped:
        raise ValueError(
            f"batch is None while a checkpoint recomputes a layer, and using_batch cannot tell "
            f"which batch it had: checkpoints are nested, or over {REMEMBERED_SCOPES} blocks have "
            f"run since. Pass batch to the layer, or call backward() inside the block"
        )
    return ScopedBatch()


@uncompiled
def _enter(batch: Tensor | None, batch_size: int | None) -> tuple[_Scope, _Scope | None]:
    batch = None if batch is None else check_integers("the batch of using_batch", batch)
    scope, outer = _Scope(ScopedBatch(batch, batch_size)), _current.get()
    _current.set(scope)
    return scope, outer


@uncompiled
def _leave(scope: _Scope, outer: _Scope | None) -> None:
    scope.last_node = _next_node()
    _current.set(outer)


def _backward_pass() -> int:
    """The id of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def _next_node() -> int:
    return torch._C._autograd._get_sequence_nr()
