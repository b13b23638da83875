"""Models of several layers of one width."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from pyg_univgnn.algebra.cost import Census
from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.nn.models.model import Model
from pyg_univgnn.nn.weights import records_graph, reset_descendants


class StackedModel(Model):
    """Takes the four counts of PyG's ``GIN``."""

    _is_deep = True
    _body: ClassVar[tuple[str, ...]]
    """The children that make the last state of the pairs."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None,
        level: str,
        edge_dim: int | None,
    ) -> None:
        super().__init__(in_channels, level, edge_dim)
        self.hidden_channels = check_count("hidden_channels", hidden_channels, 1)
        self.num_layers = check_count("num_layers", num_layers, 1)
        out_channels = hidden_channels if out_channels is None else out_channels
        self.out_channels = check_count("out_channels", out_channels, 1)

    def reset_parameters(self) -> None:
        reset_descendants(self)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.hidden_channels}, {self.num_layers}, "
            f"{self.out_channels}, {self.extra_repr()})"
        )

    def _pricer(self, census: Census, *inputs: Tensor) -> Pricer:
        """If only the readout is trained, no state of the pairs is kept unless it reads them."""
        body = (records_graph(getattr(self, name), *inputs) for name in self._body)
        return replace(
            super()._pricer(census, *inputs), body_grad=self._out_order == 2 or any(body)
        )

    def extra_repr(self) -> str:
        return f"level={self.level!r}"
