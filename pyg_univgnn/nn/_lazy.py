"""``in_channels=-1`` and ``edge_dim=-1``: widths from the first call, or from saved weights."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyg_univgnn._algebra.options import LAZY
from pyg_univgnn._batch.tracing import uncompiled
from pyg_univgnn.nn._no_messages import NoMessages
from pyg_univgnn.nn._weights import materialize
from pyg_univgnn.nn.layers.linear import EquivariantLinear


class Reader(NamedTuple):
    """A first layer. Its width is ``extra`` plus those of the arguments that it reads."""

    name: str
    extra: int
    x: bool = True
    edge_attr: bool = True


class LazyWidths(NoMessages):
    """A subclass lists its first layers: each an ``EquivariantLinear`` or PyG's ``Linear``."""

    in_channels: int
    edge_dim: int | None
    _loaded_while_lazy: frozenset[str] = frozenset()

    @property
    @abstractmethod
    def _like(self) -> Tensor:
        """A weight, for its dtype and device. The first parameter may be an explainer's mask."""

    @abstractmethod
    def _readers(self) -> list[Reader]: ...

    @property
    def _dense_channels(self) -> int:
        """Those of ``GraphTensor.from_pyg``."""
        lazy = LAZY in (self.in_channels, self.edge_dim)
        return LAZY if lazy else 1 + (self.edge_dim or 0) + self.in_channels

    @uncompiled
    @torch.no_grad()
    def _settle(self, in_channels: int | None, edge_dim: int | None) -> None:
        """Settle each width that is lazy here and not None there. Loaded weights are kept."""
        loaded = [
            (weight, weight.clone())
            for name, weight in self.named_parameters()
            if name in self._loaded_while_lazy and not is_lazy(weight)
        ]
        x = in_channels if self.in_channels == LAZY else self.in_channels
        edges = edge_dim if self.edge_dim == LAZY else self.edge_dim or 0
        for reader in self._readers():
            parts = [reader.extra, x if reader.x else 0, edges if reader.edge_attr else 0]
            if None not in parts:
                self._settle_reader(reader, sum(each or 0 for each in parts))
        if x is not None:
            self.in_channels = x
        if edges is not None and self.edge_dim is not None:
            self.edge_dim = edges
        for weight, values in loaded:
            weight.copy_(values)

    def _settle_reader(self, reader: Reader, width: int) -> None:
        layer = self.get_submodule(reader.name)
        if layer.in_channels not in (LAZY, width):
            raise ValueError(
                f"x and edge_attr have {width - reader.extra} channels, but the loaded weights "
                f"are for {layer.in_channels - reader.extra} in all"
            )
        if isinstance(layer, EquivariantLinear):
            layer._settle(width)
        elif layer.in_channels == LAZY:
            materialize(layer.weight, (layer.out_channels, width), self._like)
            layer.in_channels = width
            layer.reset_parameters()

    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        """A layer that reads both shows only their sum. If both are lazy, a call splits it."""
        x = edges = None
        for name, extra, reads_x, reads_edges in self._readers():
            read = [self.in_channels] * reads_x + [self.edge_dim or 0] * reads_edges
            if (shape := shapes.get(f"{name}.weight")) and read.count(LAZY) == 1:
                rest = max(shape[1] - extra - sum(each for each in read if each != LAZY), 0)
                x, edges = rest if reads_x else x, rest if reads_edges else edges
        return x, edges

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if LAZY in (self.in_channels, self.edge_dim):
            shapes = {
                name.removeprefix(prefix): torch.Size() if is_lazy(weight) else weight.shape
                for name, weight in state_dict.items()
                if name.startswith(prefix) and isinstance(weight, Tensor)
            }
            self._settle(*self._saved_widths(shapes))
            if not any(map(is_lazy, state_dict.values())):  # Or its biases were never drawn.
                self._loaded_while_lazy |= set(shapes)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
