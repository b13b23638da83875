"""Save memory by running layers again in the backward pass."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from pyg_univgnn.data.tracing import is_symbolic, is_traced

Layer = Callable[[list[Tensor]], list[Tensor]]
"""From one state to the next. It may empty its list, to free the tensors as soon as it can."""

_TRIM_FROM = 2**20
"""Bytes of a state. Below that, little can be given back."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def recomputed(layers: Sequence[Layer], owner: Module, each_state: bool) -> list[Layer]:
    """The same steps, which keep only their inputs. ``owner`` has their weights.

    Unless the caller needs ``each_state``, the first half become one step. Memory peaks in the
    backward pass of the last layer, and they do not need their inputs until later.
    """
    if is_symbolic():
        return [partial(_checkpointed, layer) for layer in layers]
    if is_traced() or not torch.is_grad_enabled():  # torch.func allows no checkpoint.
        return list(layers)
    bound = (with_present_weights(owner, partial(_after_trim, layer)) for layer in layers)
    steps: list[Layer] = [partial(_checkpointed, layer) for layer in bound]
    if each_state or (half := len(steps) // 2) < 2:
        return steps
    return [partial(_checkpointed, partial(_in_turn, steps[:half])), *steps[half:]]


def with_present_weights(owner: Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """By the backward pass, a caller's ``functional_call`` will have put others in their place."""
    bound = _Bound(owner, function)
    call = partial(functional_call, bound, dict(bound.named_parameters()))
    return lambda *args: call(args)


class _Bound(Module):
    def __init__(self, owner: Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.function = owner, partial(function)

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def _checkpointed(layer: Layer, state: list[Tensor]) -> list[Tensor]:
    return checkpoint(lambda *tensors: layer(list(tensors)), *state, use_reentrant=False)


def _after_trim(layer: Layer, state: list[Tensor]) -> list[Tensor]:
    """Small blocks get between the freed tensors of the last layer, and glibc then neither reuses
    those nor gives them back. The process would keep three quarters of what it takes to store all.
    """
    if _malloc_trim is not None and state[0].is_cpu and state[0].nbytes >= _TRIM_FROM:
        _malloc_trim(0)
    return layer(state)


def _in_turn(layers: Sequence[Layer], state: list[Tensor]) -> list[Tensor]:
    for layer in layers:
        state = layer(state)
    return state
