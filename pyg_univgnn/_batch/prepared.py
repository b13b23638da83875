"""Keep the tables of a prepared batch through its moves, its copies and pickling.

A layer gets ``data.edge_index`` and not ``data``, so it finds the tables by that tensor's mirror.
``data.to(device)`` makes new tensors, which must inherit the mirrors. An attribute that PyG moves
along could not tell such a copy from a tensor that the user has replaced, nor which shallow copy of
the ``Data`` is moving. Only the storage sees both, so a prepared batch has a storage of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Data
from torch_geometric.data.storage import GlobalStorage

from pyg_univgnn._batch.tables import Mirror, known_mirror, with_mirror
from pyg_univgnn._batch.transfer import download

ID_KEYS = "edge_index", "batch", "edge_label_index"

FORMAT = 1
"""The version of the tables in ``Mirror.found``. A saved batch of another one is read again."""

_COPIES = (
    *(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.pin_memory),
    *(Tensor.clone, Tensor.detach, Tensor.contiguous, Tensor.__deepcopy__),
)


def keep_mirrors(data: Data, mirrors: dict[str, Mirror]) -> None:
    """Give ``data`` a storage with the same attributes, whose ids have these mirrors."""
    storage = PreparedStorage()
    storage.__dict__.update(vars(data.stores[0]))
    for key, mirror in mirrors.items():
        storage.attach(key, mirror)
    vars(data)["_store"] = storage


class PreparedStorage(GlobalStorage):  # type: ignore[misc]
    """The attributes of a prepared ``Data``, and their tables. Pickles name this class."""

    def attach(self, key: str, mirror: Mirror) -> None:
        """Put the mirror on a new tensor, so that the raw batch does not keep the tables alive."""
        ids = self[key]
        with torch.inference_mode(False):  # An inference tensor keeps no record of changes.
            self[key] = with_mirror(ids.clone() if ids.is_inference() else ids.detach(), mirror)

    def apply(self, func: Callable[[Any], Any], *args: str) -> "PreparedStorage":
        with _CopiesInheritMirrors():  # Every move of a Data comes here, as does any function.
            return super().apply(func, *args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PreparedStorage":
        with _CopiesInheritMirrors():
            return super().__deepcopy__(memo)

    def __getstate__(self) -> dict[str, Any]:
        """Add the tables that still hold. The mirrors' ids can be copied from the tensors again."""
        mirrors = {key: known_mirror(self[key]) for key in ID_KEYS if type(self.get(key)) is Tensor}
        tables = {key: mirror.found for key, mirror in mirrors.items() if mirror is not None}
        return super().__getstate__() | {"_found": {FORMAT: tables}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tables = state.pop("_found").get(FORMAT, {})
        super().__setstate__(state)
        for key, found in tables.items():
            if self[key].is_cpu:
                self.attach(key, Mirror(download(self[key]), found))


class _CopiesInheritMirrors(TorchFunctionMode):
    """While it is active, an exact copy of a tensor gets that tensor's mirror."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mirror = known_mirror(args[0]) if func in _COPIES else None
        if mirror is None:
            return func(*args, **kwargs or {})
        with torch.inference_mode(False):
            copy = func(*args, **kwargs or {})
        return with_mirror(copy, mirror) if copy.dtype == args[0].dtype else copy


# With this, the list of PyG's classes that lets torch.load open a graph opens a prepared one too.
torch.serialization.add_safe_globals([PreparedStorage])
