"""``using_batch``, which supplies ``batch`` to layers whose container does not hand it on.

A checkpoint runs a layer again in the backward pass, when its block may have ended or another may
be open. What the two runs have in common is the memory of ``edge_index``. So each layer notes which
batch went with which memory, and a recomputation that these notes do not settle is an error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import EllipsisType
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyg_univgnn._batch.arguments import check_integers
from pyg_univgnn._batch.tables import Mirror, memory_of, mirror_of, same_ids
from pyg_univgnn._batch.tracing import is_traced

LEFT_OUT: Final = ...
"""The default of ``batch``. Unlike None, it does not say that the nodes are one graph."""

BatchVector = Tensor | EllipsisType | None


class _Block(NamedTuple):
    """The arguments of ``using_batch``."""

    batch: Tensor | None
    batch_size: int | None
    backward_pass: int = -1
    """The id of the backward pass during which the block was entered, or -1."""


class _Note(NamedTuple):
    """The batch that a layer got, as a copy: the caller may reuse their tensor."""

    batch: Mirror | None = None
    batch_size: int | None = None
    device: torch.device | None = None

    def agrees_with(self, other: "_Note") -> bool:
        if self.batch is None or other.batch is None:
            return self.batch is other.batch and self.batch_size == other.batch_size
        return self.batch_size == other.batch_size and same_ids(self.batch.ids, other.batch.ids)


_open_block: ContextVar[_Block | None] = ContextVar("using_batch", default=None)
_compiled_blocks: list[_Block] = []
"""The blocks inside the code that ``torch.compile`` is tracing, which cannot read a ContextVar."""

_notes: WeakKeyDictionary[object, WeakIdKeyDictionary] = WeakKeyDictionary()
"""A note by layer, and then by the memory of its input. None if they met several batches."""
_layers_in_blocks: WeakSet[object] = WeakSet()
"""The layers that have ever taken their batch from a block."""


@contextmanager
def using_batch(batch: Tensor | None, batch_size: int | None = None) -> Iterator[None]:
    """Give ``batch`` to every layer that is called without one inside this block.

    It is for containers that do not hand ``batch`` to their convolution, such as ``GPSConv``. An
    explicit ``batch`` wins. A layer that a checkpoint runs again gets the batch that went with its
    ``edge_index``. If that does not settle it, an error says to enter the block in the checkpoint.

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
        _compiled_blocks.append(_Block(batch, batch_size))
        try:
            yield
        finally:
            _compiled_blocks.pop()
        return
    token = _open_block.set(_Block(batch, batch_size, _backward_pass()))
    try:
        yield
    finally:
        _open_block.reset(token)


def is_block_known() -> bool:
    """Whether it is settled which block is open. Compiled code may later be called inside any."""
    return not torch.compiler.is_dynamo_compiling() or bool(_compiled_blocks)


def supplies_batch() -> bool:
    """Whether a block is open, or a layer runs again that has already passed its checks."""
    return _open_block.get() is not None or _backward_pass() >= 0


def fill_in_batch(
    layer: object, source: object, batch: BatchVector, batch_size: int | None, num_nodes: int | None
) -> tuple[BatchVector, int | None]:
    """Return ``batch`` and ``batch_size``: the caller's, or without a ``batch``, the block's.

    ``source`` is the caller's ``edge_index``, or ``x`` where there are no edges.
    """
    if not (batch is None or batch is LEFT_OUT) or not is_block_known():
        return batch, batch_size
    is_compiling = torch.compiler.is_dynamo_compiling()
    block = _compiled_blocks[-1] if is_compiling else _find_block(layer, source)
    if block is None:
        return batch, batch_size
    if block.batch is not None and num_nodes is not None and block.batch.shape != (num_nodes,):
        raise ValueError(
            f"the batch of using_batch has shape {list(block.batch.shape)}, expected "
            f"[{num_nodes}]: one graph id for each node. After pooling, enter using_batch again "
            f"with the new batch"
        )
    return block.batch, block.batch_size if batch_size is None else batch_size


def _find_block(layer: object, source: object) -> _Block | None:
    """Return the open block, or in a recomputation, one like that of the first run."""
    block, backward_pass = _open_block.get(), _backward_pass()
    memory = None if is_traced() or torch.is_inference_mode_enabled() else memory_of(source)
    is_inside_checkpoint = block is not None and block.backward_pass == backward_pass
    if backward_pass >= 0 and not is_inside_checkpoint:
        return _recall(layer, memory)

    notes = _notes.setdefault(layer, WeakIdKeyDictionary())
    if block is not None:
        _layers_in_blocks.add(layer)
    if memory is not None:
        batch, batch_size, _ = block or _Block(None, None)
        note = _Note(None, batch_size)
        if batch is not None:
            note = _Note(mirror_of(batch), batch_size, batch.device)
        earlier = notes.setdefault(memory, note)
        if earlier is not None and not earlier.agrees_with(note):
            notes[memory] = None
    return block


def _recall(layer: object, memory: object) -> _Block | None:
    if layer in _notes and layer not in _layers_in_blocks:
        return None
    note = _notes[layer].get(memory) if layer in _notes and memory is not None else None
    if note is None:
        raise ValueError(
            "a checkpoint runs a layer again, and using_batch cannot tell which batch it had at "
            "first: its edge_index is made inside the checkpoint, or has come with several "
            "batches. Enter using_batch inside the checkpoint, or pass batch to the layer"
        )
    if note.batch is None or note.device is None:
        return _Block(None, note.batch_size)
    return _Block(note.batch.to(note.device), note.batch_size)


def _backward_pass() -> int:
    """Return the id of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()
