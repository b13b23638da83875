"""Build a batch's index tables once, and share them among layers."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from pyg_univgnn.data.tracing import Function, is_traced

Value = TypeVar("Value")

_by_contents: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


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


class Latest(Generic[Value]):
    """A cache of one value, built from some integer tensors and options."""

    def __init__(self) -> None:
        self._entry: tuple[list[_Snapshot], Hashable, Value] | None = None

    def get(
        self, tensors: Sequence[Tensor], options: Hashable, build: Callable[[], Value]
    ) -> Value:
        if is_traced():
            return build()
        if (entry := self._entry) is not None:
            snapshots, known_options, value = entry
            if (len(snapshots), known_options) == (len(tensors), options) and all(
                map(_Snapshot.matches, snapshots, tensors)
            ):
                return value
        with torch.inference_mode(False):
            value = build()
            self._entry = list(map(_Snapshot, tensors)), options, value
        return value


def free_to_read(tensor: Tensor) -> bool:
    """Whether the host can read a tensor without waiting for a device."""
    return tensor.is_cpu


class _Snapshot:
    def __init__(self, tensor: Tensor) -> None:
        self._contents = tensor.clone()
        self._remember(tensor)

    def matches(self, tensor: Tensor) -> bool:
        """Only contents show a change made through NumPy, so compare them where that is free."""
        reference, version = self._source
        if not free_to_read(tensor) and reference() is tensor and version is not None:
            return tensor._version == version
        known = self._contents
        if (known.device, known.dtype) != (tensor.device, tensor.dtype) or not known.equal(tensor):
            return False
        self._remember(tensor)
        return True

    def _remember(self, tensor: Tensor) -> None:
        self._source = weakref.ref(tensor), None if tensor.is_inference() else tensor._version
