"""Small helpers that draw, shape and inspect the weights of modules."""

from itertools import chain
from math import sqrt
from typing import Any, cast
from zlib import crc32

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter, is_lazy
from torch_geometric.nn import Linear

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


@torch.no_grad()
def rescale(layer: object, gain: float) -> None:
    """Multiply what a ``Linear`` has just drawn. It stays plain, for ``quantize_dynamic`` to find.

    The parameters behind a pruned or parametrised weight are not drawn again, and so stay as well.
    """
    if isinstance(layer, torch.nn.Linear):
        layer.weight.mul_(gain)
        if layer.bias is not None:
            layer.bias.mul_(gain)


class GainLinear(torch.nn.Linear):
    """A ``Linear`` whose weights start at ``gain`` times torch's."""

    def __init__(self, in_channels: int, out_channels: int, gain: float, bias: bool = True) -> None:
        self.gain = gain
        super().__init__(in_channels, out_channels, bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight *= self.gain


class Projection(Linear):  # type: ignore[misc]
    """A linear map with no bias, which can be resized and leaves torch's random numbers alone.

    Its weights have a deviation of ``gain / sqrt(in_channels)``. That width may be 0, or -1.
    """

    __deepcopy__ = None  # That of PyG 2.6 would return a plain Linear.

    def __init__(self, in_channels: int, out_channels: int, gain: float) -> None:
        self.gain = gain
        super().__init__(in_channels or 1, out_channels, bias=False)  # PyG takes 0 for lazy.
        if not in_channels:
            self.resize(0, self.weight)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.in_channels > 0:
            # The seed follows from torch's state, and differs among the maps of one module.
            seed = crc32(torch.get_rng_state().numpy().tobytes() + str(self.gain).encode())
            generator = torch.Generator().manual_seed(seed)
            normal = torch.randn(self.weight.shape, generator=generator, device="cpu")
            self.weight.copy_(normal * self.gain / sqrt(self.in_channels))

    def matrix(self) -> Tensor:
        """Return the weight. Pruning computes it in a hook, which an empty call runs."""
        if isinstance(weight := self.weight, torch.nn.Parameter):
            return weight
        self(weight.new_empty(0, self.in_channels))
        return self.weight

    @torch.inference_mode(False)
    def resize(self, in_channels: int, like: Tensor) -> None:
        """Draw weights of this width, into the parameter that an optimiser may already hold."""
        self.in_channels, shape = in_channels, (self.out_channels, in_channels)
        if is_lazy(self.weight):
            materialize(self.weight, shape, like)
        else:
            self.weight.grad, self.weight.data = None, self.weight.new_empty(shape)
        self.reset_parameters()


def reset_descendants(module: torch.nn.Module) -> None:
    """Call ``reset_parameters`` on the outermost modules below this one that have it."""
    for child in module.children():
        if hasattr(child, "reset_parameters"):
            cast(Any, child).reset_parameters()
        else:
            reset_descendants(child)


def move_bare_weights(wrapper: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rename weights that were saved without the wrapper, so that ``wrapper.conv`` loads them.

    Such a dict lacks the branch, and needs ``strict=False``, which would drop them without a word.
    """
    if f"{prefix}pairs.lin_out.weight" in state_dict:
        return
    names = {name for name in wrapper.conv.state_dict() if prefix + name in state_dict}
    if names - wrapper.state_dict().keys():  # A name that both have shows nothing.
        for name in names:
            state_dict.setdefault(f"{prefix}conv.{name}", state_dict.pop(prefix + name))


def records_graph(module: torch.nn.Module, *inputs: Tensor) -> bool:
    """Return whether autograd would keep anything of a call."""
    tensors = chain(inputs, module.parameters())
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
