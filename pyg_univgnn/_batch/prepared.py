"""A ``Data`` whose ids take their mirrors along, so that no layer fetches them from a device.

The ids stay plain tensors: ``torch.compile`` refuses a subclass. It is their storage that differs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.storage import GlobalStorage

from pyg_univgnn._batch.tables import Mirror, known_mirror, with_mirror
from pyg_univgnn._batch.transfer import download

KEYS = "edge_index", "batch", "edge_label_index"

FORMAT = 1
"""Of ``Mirror.found``. Raise it when those tables change, and a saved batch is read again."""


def keep_mirrors(data: Data, mirrors: dict[str, Mirror]) -> None:
    (store,) = data.stores
    object.__setattr__(store, "__class__", PreparedStorage)
    for key, mirror in mirrors.items():
        store[key] = _alias(store[key], Tensor, mirror)


class PreparedStorage(GlobalStorage):  # type: ignore[misc]
    """Pickles name this class."""

    def apply(self, func: Callable[[Any], Any], *args: str) -> "PreparedStorage":
        """Every move and copy of a ``Data`` comes here, but so does any other function."""
        mirrors = {id(self[key]): mirror for key, mirror in self._mirrors().items()}

        def watched(value: Any) -> Any:
            if id(value) not in mirrors:
                return func(value)
            result = func(_alias(value, _Probe, mirrors[id(value)]))
            if not isinstance(result, _Probe):
                return result
            return _alias(result, Tensor, known_mirror(result))

        return super().apply(watched, *args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PreparedStorage":
        copy = super().__deepcopy__(memo)
        for key, mirror in self._mirrors().items():
            copy[key] = _alias(copy[key], Tensor, mirror)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """Without the mirrors' ids, which the host can copy from the tensors."""
        found = {key: mirror.found for key, mirror in self._mirrors().items()}
        return super().__getstate__() | {"_found": {FORMAT: found}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tables = state.pop("_found").get(FORMAT, {})
        super().__setstate__(state)
        for key, found in tables.items():
            if self[key].is_cpu:
                self[key] = _alias(self[key], Tensor, Mirror(download(self[key]), found))

    def _mirrors(self) -> dict[str, Mirror]:
        """Those that still hold."""
        known = {key: known_mirror(ids) for key in KEYS if type(ids := self.get(key)) is Tensor}
        return {key: mirror for key, mirror in known.items() if mirror is not None}


def _carrying(method: Callable[..., Tensor]) -> Any:
    def carry(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with torch.inference_mode(False):  # Or the copy would keep no record of changes.
            copy = method(self, *args, **kwargs)
        return _alias(copy, _Probe, known_mirror(self)) if copy.dtype == self.dtype else copy

    return carry


class _Probe(Tensor):
    """Shows whether a function keeps the ids: any but these methods give a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Which is none at all.

    to, cpu, cuda = _carrying(Tensor.to), _carrying(Tensor.cpu), _carrying(Tensor.cuda)
    clone, detach = _carrying(Tensor.clone), _carrying(Tensor.detach)
    contiguous, pin_memory = _carrying(Tensor.contiguous), _carrying(Tensor.pin_memory)


def _alias(ids: Tensor, cls: type[Tensor], mirror: Mirror | None) -> Tensor:
    """In the same memory, if that keeps a record of changes."""
    with torch.inference_mode(False):
        # Not a view, whose base a compiler would guard on.
        alias = Tensor.clone(ids) if ids.is_inference() else Tensor.detach(ids)
        alias = alias if cls is Tensor else alias.as_subclass(cls)
    return alias if mirror is None else with_mirror(alias, mirror)


# Otherwise a list of PyG's own classes, which lets torch.load open a graph, would not open ours.
torch.serialization.add_safe_globals([PreparedStorage])
