"""Small helpers that draw, shape and inspect the weights of modules."""

from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from pyg_univgnn._algebra.options import check_choice


def check_basis(aggr: str, basis: str) -> None:
    check_choice("aggr", aggr, ("mean", "sum", "max", "min"))
    check_choice("basis", basis, ("diagram", "orbit"))
    if basis == "orbit" and aggr != "sum":
        raise ValueError(
            f"basis='orbit' is defined for sums, but aggr is {aggr!r}; pass aggr='sum'"
        )


@torch.inference_mode(False)
def materialize(weight: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    """Give a lazy weight its shape. It stays trainable if the first call is for inference."""
    cast(UninitializedParameter, weight).materialize(shape, like.device, like.dtype)


@torch.inference_mode(False)
def resize(linear: torch.nn.Module, in_features: int) -> bool:
    """Give a ``Linear`` the width of the weights that it will load, and return whether it has it.

    That cannot be done to one that is wrapped, pruned or parametrised.
    """
    is_plain = isinstance(linear, torch.nn.Linear) and "weight" in dict(linear.named_parameters())
    if is_plain and (layer := cast(torch.nn.Linear, linear)).in_features != in_features:
        layer.in_features, layer.weight.grad = in_features, None
        layer.weight.data = layer.weight.new_zeros(layer.out_features, in_features)
    return getattr(linear, "in_features", None) == in_features


class GainLinear(torch.nn.Linear):
    """A ``Linear`` whose weights start at ``gain`` times torch's."""

    def __init__(self, in_channels: int, out_channels: int, gain: float, bias: bool = True) -> None:
        self.gain = gain
        super().__init__(in_channels, out_channels, bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight *= self.gain


def reset_descendants(module: torch.nn.Module) -> None:
    """Call ``reset_parameters`` on the outermost modules below this one that have it."""
    for child in module.children():
        if hasattr(child, "reset_parameters"):
            cast(Any, child).reset_parameters()
        else:
            reset_descendants(child)


def records_graph(module: torch.nn.Module, *inputs: Tensor) -> bool:
    """Return whether autograd would keep anything of a call."""
    tensors = chain(inputs, module.parameters())
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
