"""Build a batch's index tables once, share them among layers, and free them with the batch.

A *table* is a tensor of row numbers that depends on a batch's ids alone. Ids are checked and
indexed on the host, from their *mirror*: a NumPy copy, which spares later layers a wait for the
device. Nothing is cached in traced code.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from pyg_univgnn._batch.tracing import Function, is_traced
from pyg_univgnn._batch.transfer import Ids, download, host_ids, send, upload

Value = TypeVar("Value")

RECENT_BATCHES = 8
"""Enough for the splits of a graph, or its types of edge. A list of batches must not keep all."""

_by_contents: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_mirrors = WeakIdKeyDictionary()
"""From a tensor to its mirror, and the :func:`_stamp` that it had when the two were equal."""


class TableOwner:
    """Keeps the results of ``table`` functions for as long as it lives."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, Any] = {}


def table(build: Function) -> Function:
    """Return ``build(owner, *hashable)``, cached in the :class:`TableOwner` that it is given."""

    @wraps(build)
    def lookup(owner: TableOwner, *args: Hashable) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return build(owner, *args)
        key = build, *args
        if (known := owner._tables.get(key)) is not None:
            return known
        if is_traced():
            return build(owner, *args)
        # A table first needed for evaluation may be saved for a backward pass later.
        with torch.inference_mode(False):
            return owner._tables.setdefault(key, build(owner, *args))

    return cast(Function, lookup)


def shared(build: Callable[..., Value], device: torch.device, *keys: Tensor) -> Value:
    """Return ``build(*keys, device)``, cached by the keys' contents while ``keys[0]`` lives.

    A registered operator takes only tensors, and so finds its tables by them. The keys are on the
    host, so that this never waits for a device.
    """
    if is_traced():
        return build(*keys, device)
    contents = build, device, *(key.numpy().tobytes() for key in keys)
    if (value := _by_contents.get(contents)) is None:
        with torch.inference_mode(False):
            value = _by_contents[contents] = build(*(key.clone() for key in keys), device)
    vars(keys[0])["_keeps_alive"] = value
    return value


class _Entry(NamedTuple):
    arrays: list[Ids]
    options: Hashable
    value: "weakref.ref[Any]"
    owners: WeakIdKeyDictionary
    """From the memory of each owner to the value: the only references that keep it alive."""


class Recent(Generic[Value]):
    """A cache of the last few values that were built from some options and from ids.

    It keeps a value for as long as one of its *owners* lives: the caller's tensors that held those
    ids. So graphs that take turns are indexed once, and a deleted graph leaves nothing behind.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def get(
        self, arrays: list[Ids], options: Hashable, build: Callable[[], Value], owner: object = None
    ) -> Value:
        """Return the value for these ids and options, from ``build`` if none is cached.

        The arrays must never change, and the value must not refer to its ``owner``.
        """
        if is_traced():
            return build()
        for entry in self._entries:
            value = entry.value()
            if value is None or entry.options != options or len(entry.arrays) != len(arrays):
                continue
            if all(map(same_ids, entry.arrays, arrays)):
                break
        else:
            with torch.inference_mode(False):
                value = build()
            reference = weakref.ref(value, lambda _: arrays.clear())
            entry = _Entry(arrays, options, reference, WeakIdKeyDictionary())
        if (memory := memory_of(owner)) is not None:
            entry.owners[memory] = value
        # An entry whose value has died has lost its arrays too.
        others = [other for other in self._entries if other is not entry and other.arrays]
        self._entries = [entry, *others][:RECENT_BATCHES]
        return cast(Value, value)


def memory_of(source: object) -> object:
    """Return the object that a tensor shares with its views and with what ``detach`` returns.

    A sparse matrix stands for itself, and anything else gives None.
    """
    if isinstance(source, EdgeIndex):
        source = source.as_tensor()
    if isinstance(source, Tensor) and source.layout == torch.strided:
        return source.untyped_storage()
    return source if isinstance(source, Tensor | SparseTensor) else None


class Mirror(NamedTuple):
    """The host's copy of a tensor of ids. Neither part changes once a tensor has it."""

    ids: Ids
    found: dict[Hashable, Any]
    """The tables that ``Prepare`` has built from the ids, as arrays and tensors on the host."""

    def to(self, device: torch.device) -> Tensor:
        """Return a new tensor of these ids, which has this mirror."""
        return with_mirror(upload(self.ids, device), self)


def mirror_of(tensor: Tensor) -> Mirror:
    """Return the tensor's mirror. Making one waits for a device: once, and after each change."""
    if is_traced():
        return Mirror(download(tensor), {})
    if (mirror := known_mirror(tensor)) is None:
        mirror = Mirror(download(tensor), {})
        if not free_to_read(tensor):
            with_mirror(tensor, mirror)
    return mirror


def ids_of(tensor: Tensor) -> Ids:
    """Return the tensor's ids, to be read at once: they may be in its own memory.

    This attaches no new mirror, so an operator may use it on a buffer that a compiler refills.
    """
    if free_to_read(tensor):
        return host_ids(tensor)
    mirror = known_mirror(tensor)
    return download(tensor) if mirror is None else mirror.ids


def known_mirror(tensor: Tensor) -> Mirror | None:
    """Return the tensor's mirror, or None if it has none or has changed since."""
    if (entry := _mirrors.get(tensor)) is None:
        return None
    mirror, stamp = entry
    if free_to_read(tensor):  # Only the contents show a change that was made through NumPy.
        return mirror if same_ids(mirror.ids, host_ids(tensor)) else None
    return mirror if stamp == _stamp(tensor) else None


def with_mirror(tensor: Tensor, mirror: Mirror) -> Tensor:
    """Return ``tensor`` with this mirror. An inference tensor records no changes, and gets none."""
    if not (is_traced() or tensor.is_inference()):
        _mirrors[tensor] = mirror, _stamp(tensor)
    return tensor


def mirrored(ids: Tensor, device: torch.device) -> Tensor:
    """Return the host's ids on ``device``, with a mirror if they need one there."""
    sent = send(ids, device)
    # The mirror is a copy, because sharing a tensor with another process frees its old memory.
    return sent if free_to_read(sent) else with_mirror(sent, Mirror(ids.numpy().copy(), {}))


def alike(copy: Tensor, original: Tensor) -> Tensor:
    """Return ``copy`` with the mirror of ``original``, if that has one and is on a device."""
    mirror = None if is_traced() or free_to_read(original) else known_mirror(original)
    return copy if mirror is None else with_mirror(copy, mirror)


def check_unchanged(ids: Tensor, our_copy: Tensor) -> None:
    """Have a device compare the caller's ids with our copy of their mirror, while the host goes on.

    A write through ``.data``, by ``torch.distributed`` or by another library leaves no record.
    """
    if not (free_to_read(ids) or is_traced()):
        check = torch._assert if ids.is_mps else torch._assert_async  # MPS may have to wait.
        check(
            (ids == our_copy).all(),
            "edge_index, batch or edge_label_index was overwritten in a way that torch does not "
            "record, since pyg_univgnn last read it; pass a clone() of it",
        )


def same_ids(first: Ids, other: Ids) -> bool:
    return first is other or (first.shape == other.shape and bool((first == other).all()))


def free_to_read(tensor: Tensor) -> bool:
    """Whether the host can read a tensor without waiting for a device."""
    return tensor.is_cpu


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    """Return what changes with a tensor: its version, or its memory if ``data`` is assigned to."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor._version, weakref.ref(tensor.untyped_storage()), place
