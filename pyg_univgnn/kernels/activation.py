"""Pointwise functions, as the executors see them."""

from collections.abc import Callable

import torch
from torch import Tensor

Activation = Callable[[Tensor], Tensor]

_SPELLINGS = {
    "sigmoid": (torch.nn.Sigmoid, torch.sigmoid, torch.nn.functional.sigmoid, torch.sigmoid_),
    "relu": (torch.nn.ReLU, torch.relu, torch.nn.functional.relu, torch.relu_),
}


class OnCopy(torch.nn.Module):
    """Shields the input of an in-place activation, which the backward pass differentiates by."""

    def __init__(self, act: Activation) -> None:
        super().__init__()
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x.clone())


def compiled_name(act: Activation) -> str | None:
    """The name of ``act`` if the compiled kernel has it. Subclasses and hooks may change it."""
    if isinstance(act, torch.nn.Module) and (act._forward_hooks or act._forward_pre_hooks):
        return None
    if isinstance(act, OnCopy):
        return compiled_name(act.act)
    for name, spellings in _SPELLINGS.items():
        if act in spellings or type(act) in spellings:
            return name
    return None
