"""A layout as code outside the operators sees it: through tensors alone, which can be traced."""

import torch
from torch import Tensor
from torch.library import get_ctx

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import TableOwner, table
from pyg_univgnn._batch.tracing import is_traced, register
from pyg_univgnn._batch.transfer import host_ids


class Packing(TableOwner):
    """Stands for ``Layout.of(key, device)``, and takes its tables from registered operators.

    The *key* is the graphs' sizes in ascending order, on the host. A tracer knows a number that
    depends on data only as the length of a tensor. So ``extents`` are tensors with as many rows as
    orders 1, 2 and so on have. The methods are those of :class:`Layout`.
    """

    def __init__(self, key: Tensor, device: torch.device, *extents: Tensor) -> None:
        super().__init__()
        self.key, self.device, self._extents = key, device, (key, *extents)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.key, self.device)

    def num_rows(self, order: int) -> int:
        is_known = order < len(self._extents)
        return (self._extents[order] if is_known else _extent(self.key, order)).size(0)

    @table
    def select(self, order: int, axes: tuple[int, ...]) -> Tensor:
        if is_traced():
            return _select(self.key, self.device, self.num_rows(order), order, list(axes))
        return self.layout.select(order, axes)

    def locate(self, nodes: Tensor) -> Tensor:
        return _locate(self.key, nodes) if is_traced() else self.layout.locate(nodes.unbind())

    @table
    def graph_size(self, order: int) -> Tensor:
        sizes = self.key.to(self.device) if is_traced() else self.layout.sizes
        return sizes[self.select(order, ())] if order else sizes


def extent(sizes: Tensor, order: int) -> Tensor:
    """Return a tensor with no columns, and a row for each tuple of this order."""
    return sizes.new_empty(int((host_ids(sizes) ** order).sum()), 0)


_extent = register(
    "extent(Tensor sizes, int order) -> Tensor",
    extent,
    lambda sizes, order: sizes.new_empty(get_ctx().new_dynamic_size(), 0),
)
_select = register(
    "select(Tensor sizes, Device device, SymInt rows, int order, int[] axes) -> Tensor",
    lambda sizes, device, _, order, axes: Layout.of(sizes, device).select(order, (*axes,)).clone(),
    lambda sizes, device, rows, *_: sizes.new_empty(rows, device=device),
)
_locate = register(
    "locate(Tensor sizes, Tensor nodes) -> Tensor",
    lambda sizes, nodes: Layout.of(sizes, nodes.device).locate(nodes.unbind()).clone(),
    lambda sizes, nodes: nodes.new_empty(nodes.size(1)),
)
