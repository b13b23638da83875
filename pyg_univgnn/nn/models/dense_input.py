"""Models that start from ``GraphTensor.from_pyg``, whose channels are those of x and the edges."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from pyg_univgnn.algebra.options import LAZY
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.nn.models.model import Model


class DenseInputModel(Model):
    """Turns two widths that may be lazy into the one width of the first layer."""

    @property
    def _dense_channels(self) -> int:
        if LAZY in (self.in_channels, self.edge_dim):
            return LAZY
        return 1 + (self.edge_dim or 0) + self.in_channels

    def _price_dense(self, pricer: Pricer, first_layer: Callable[[Pricer], Usage]) -> Usage:
        """Building the dense input, and then the layer that reads it."""
        alive = 0 if pricer.grad else pricer.size(2, self._dense_channels)
        reading = first_layer(replace(pricer, holds_input=True)).beside(alive)
        return replace(pricer.tensor(2, self._dense_channels), work=0) + reading

    @abstractmethod
    def _materialize_dense(self, channels: int) -> int:
        """Settle the first layer's width if it is lazy, and return the width that it has."""

    @abstractmethod
    def _first_weight(self) -> str:
        """The name of a weight whose second axis is the first layer's width."""

    def _materialize(self, in_channels: int | None, edge_dim: int | None) -> None:
        in_channels = in_channels if self.in_channels == LAZY else self.in_channels
        edge_dim = edge_dim if self.edge_dim == LAZY else self.edge_dim or 0
        if in_channels is None or edge_dim is None:
            return
        channels = self._materialize_dense(1 + edge_dim + in_channels)
        if channels != 1 + edge_dim + in_channels:
            raise ValueError(
                f"x and edge_attr have {in_channels} and {edge_dim} channels, but the loaded "
                f"weights are for {channels - 1} in all"
            )
        self.in_channels = in_channels
        self.edge_dim = None if self.edge_dim is None else edge_dim

    def _saved_widths(self, shapes: Mapping[str, torch.Size]) -> tuple[int | None, int | None]:
        """The weights show only the sum of the two. If both are lazy, the first call splits it."""
        shape = shapes.get(self._first_weight())
        given = [width or 0 for width in (self.in_channels, self.edge_dim) if width != LAZY]
        if not shape or not given:
            return None, None
        rest = max(shape[1] - 1 - given[0], 0)
        return rest, rest
