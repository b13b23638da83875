"""Build a batch's index tables once, and share them among layers."""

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


class TableOwner:
    """Keeps the results of ``table`` functions for as long as it lives."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, Any] = {}


def table(build: Function) -> Function:
    """Cache a function of a :class:`TableOwner` and of hashable arguments."""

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
    """``build(*keys, device)``, or its result for equal keys, which lives as long as the first.

    A registered operator takes only tensors, and finds its tables by them. The keys are on the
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
    """From each owner to the value, which this keeps alive."""


class Recent(Generic[Value]):
    """A cache of the last few values that were built from some options and from ids.

    It keeps a value for as long as one of its *owners* lives: the caller's tensors that held those
    ids. So graphs that take turns are indexed once, and a deleted graph leaves nothing behind.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def get(
        self, arrays: list[Ids], options: Hashable, build: Callable[[], Value], owner: Any = None
    ) -> Value:
        """The arrays must never change, and the value must not refer to its ``owner``."""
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
        others = [each for each in self._entries if each is not entry and each.arrays]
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
    """What ``Prepare`` has worked out from them, in arrays and host tensors."""

    def to(self, device: torch.device) -> Tensor:
        return with_mirror(upload(self.ids, device), self)


def mirror_of(tensor: Tensor) -> Mirror:
    """It waits for a device once for each tensor, and again after a change."""
    if is_traced():
        return Mirror(download(tensor), {})
    if (mirror := known_mirror(tensor)) is None:
        mirror = Mirror(download(tensor), {})
        if not free_to_read(tensor):
            with_mirror(tensor, mirror)
    return mirror


def ids_of(tensor: Tensor) -> Ids:
    """To be read at once, as they may be the tensor's own memory.

    It makes no new mirror, so it suits an operator too: a compiler refills its buffers unseen.
    """
    if free_to_read(tensor):
        return host_ids(tensor)
    mirror = known_mirror(tensor)
    return download(tensor) if mirror is None else mirror.ids


def known_mirror(tensor: Tensor) -> Mirror | None:
    """Only contents show a change made through NumPy, so compare them where that is free."""
    if (entry := _mirrors.get(tensor)) is None:
        return None
    mirror, stamp = entry
    holds = (
        same_ids(mirror.ids, host_ids(tensor)) if free_to_read(tensor) else stamp == _stamp(tensor)
    )
    return mirror if holds else None


def with_mirror(tensor: Tensor, mirror: Mirror) -> Tensor:
    """Note what it holds now. An inference tensor keeps no record of changes, so not for that."""
    if not (is_traced() or tensor.is_inference()):
        _mirrors[tensor] = mirror, _stamp(tensor)
    return tensor


def mirrored(ids: Tensor, device: torch.device) -> Tensor:
    """From the host. The mirror is a copy: sharing a tensor with a process frees its old memory."""
    sent = send(ids, device)
    return sent if free_to_read(sent) else with_mirror(sent, Mirror(ids.numpy().copy(), {}))


def alike(copy: Tensor, original: Tensor) -> Tensor:
    """A copy of some ids, with their mirror if they need one and have one."""
    mirror = None if is_traced() or free_to_read(original) else known_mirror(original)
    return copy if mirror is None else with_mirror(copy, mirror)


def check_unchanged(given: Tensor, mirrored: Tensor) -> None:
    """Have a device compare the caller's ids with our copy of their mirror, while the host goes on.

    A write through ``.data``, by ``torch.distributed`` or by another library leaves no record.
    """
    if not (free_to_read(given) or is_traced()):
        check = torch._assert if given.is_mps else torch._assert_async  # MPS may have to wait.
        check(
            (given == mirrored).all(),
            "edge_index, batch or edge_label_index was overwritten in a way that torch does not "
            "record, since pyg_univgnn last read it; pass a clone() of it",
        )


def same_ids(first: Ids, other: Ids) -> bool:
    return first is other or (first.shape == other.shape and bool((first == other).all()))


def free_to_read(tensor: Tensor) -> bool:
    """Whether the host can read a tensor without waiting for a device."""
    return tensor.is_cpu


def _stamp(tensor: Tensor) -> tuple[Any, ...]:
    """Assigning to ``data`` leaves the version as it is. The weak reference is to the memory."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor._version, weakref.ref(tensor.untyped_storage()), place
