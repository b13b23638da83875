"""Stored weights, and their translation to the diagram basis, which is the one that runs."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch_geometric.nn import Linear

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._algebra.partitions import moebius
from pyg_univgnn._algebra.plan import plan_linear
from pyg_univgnn._batch.tracing import constant, is_traced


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
    if is_plain and (own := cast(torch.nn.Linear, linear)).in_features != in_features:
        own.in_features, own.weight.grad = in_features, None
        own.weight.data = own.weight.new_zeros(own.out_features, in_features)
    return getattr(linear, "in_features", None) == in_features


def glorot_linear(in_channels: int, out_channels: int) -> Linear:
    """A dense layer, drawn as in the code of Maron et al."""
    linear = Linear(
        in_channels, out_channels, weight_initializer="glorot", bias_initializer="zeros"
    )
    torch.nn.init.zeros_(
        linear.bias
    )  # PyG leaves a lazy layer's unset if only its weight is loaded.
    return linear


class GainLinear(torch.nn.Linear):
    """Its weights start at ``gain`` times torch's."""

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
    """Whether autograd would keep anything of a call."""
    tensors = chain(inputs, module.parameters())
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def to_diagram(weight: Tensor, positions: int, basis: str) -> Tensor:
    """The fixed change of basis for weights with one row for each partition of ``positions``."""
    if basis == "diagram":
        return weight
    orbit, diagram, coefficient = _table(_moebius_terms, weight.device, positions)
    terms = weight.flatten(1).index_select(0, orbit) * coefficient.unsqueeze(1)
    return torch.zeros_like(weight.flatten(1)).index_add_(0, diagram, terms).view_as(weight)


def by_stage(weight: Tensor, in_order: int, out_order: int) -> Tensor:
    """The operators' weights in the order in which the plan's stages use them."""
    return weight.index_select(0, _table(_stage_order, weight.device, in_order, out_order))


def _table(build: Callable[..., Any], device: torch.device, *args: int) -> Tensor:
    """Not a buffer, which weight averaging, ``to_empty`` and ``type`` would overwrite."""
    return torch.tensor(build(*args), device=device) if is_traced() else _kept(build, device, *args)


@cache
@torch.inference_mode(False)
def _kept(build: Callable[..., Any], device: torch.device, *args: int) -> Tensor:
    return torch.tensor(build(*args), device=device)


@constant
def _moebius_terms(positions: int) -> tuple[tuple[int, ...], ...]:
    return tuple(zip(*moebius(positions), strict=True))


@constant
def _stage_order(in_order: int, out_order: int) -> tuple[int, ...]:
    stages = plan_linear(Basis(in_order, out_order)).stages
    return tuple(place for stage in stages for place in stage.operators)
