"""Build a batch's index tables once, share them among layers, and hide them from torch.compile."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")


def uncompiled(function: Function) -> Function:
    """Run eagerly under ``torch.compile``, which would trace each batch's tables anew."""
    return cast(Function, torch.compiler.disable(function))


class TableOwner:
    """Keeps the results of ``table`` functions for as long as it lives."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tables": {}}


def table(build: Function) -> Function:
    """Cache a function of a :class:`TableOwner` and of hashable arguments."""

    @wraps(build)
    def lookup(owner: TableOwner, *args: Hashable) -> Any:
        key = build, *args
        if key not in owner._tables:
            # A table first needed for evaluation may be saved for a backward pass later.
            with torch.inference_mode(False):
                owner._tables[key] = build(owner, *args)
        return owner._tables[key]

    return cast(Function, lookup)


class Latest(Generic[Value]):
    """A cache of one value, built from some integer tensors and options."""

    def __init__(self) -> None:
        self._entry: tuple[list[_Snapshot], Hashable, Value] | None = None

    def get(
        self, tensors: Sequence[Tensor], options: Hashable, build: Callable[[], Value]
    ) -> Value:
        if torch._C._are_functorch_transforms_active():
            return build()  # Tensors made inside torch.func die with it.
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
