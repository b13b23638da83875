"""What the paper's two networks share.

Each has *lifts*, the linear maps from its input to its hidden tensors. An activation follows, and
then a *projection*, the linear map to its output, with one bias.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._kernels.pointwise import Activation
from pyg_univgnn.nn._activation import resolve_activation
from pyg_univgnn.nn._weights import reset_descendants
from pyg_univgnn.nn.layers._base import TensorLayer
from pyg_univgnn.nn.layers.linear import EquivariantLinear


class LiftLayer(TensorLayer):
    lift: Module
    _options = "act", "aggr"

    def __init__(
        self, out_channels: int, in_order: int, out_order: int, act: str | Activation
    ) -> None:
        super().__init__()
        self.out_channels = check_count("out_channels", out_channels, 1)
        self.in_order = check_count("in_order", in_order)
        self.out_order = check_count("out_order", out_order)
        self.act = resolve_activation(act)

    @property
    def in_channels(self) -> int:
        return self._lifts[0].in_channels

    def reset_parameters(self) -> None:
        reset_descendants(self)
        torch.nn.init.zeros_(self._like)

    def extra_repr(self) -> str:
        """Return the activation's name, unless it is a module and so listed among the children."""
        name = getattr(self.act, "__name__", self.act)
        return "" if isinstance(self.act, Module) else f"act={name}"

    def _add_bias(self) -> None:
        self.bias = Parameter(torch.zeros(len(Basis(0, self.out_order)), self.out_channels))

    @property
    def _lifts(self) -> list[EquivariantLinear]:
        return cast(list[EquivariantLinear], list(self.lift.children()))

    @property
    def _like(self) -> Tensor:
        return self.bias

    def _settle(self, in_channels: int) -> None:
        for lift in self._lifts:
            lift._settle(in_channels)
