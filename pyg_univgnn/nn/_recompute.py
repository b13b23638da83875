"""Save memory by running layers again in the backward pass."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from pyg_univgnn._batch.tracing import is_symbolic, is_traced
from pyg_univgnn._kernels.pointwise import function_modes

Layer = Callable[[list[Tensor]], list[Tensor]]
"""From one state to the next. It may empty its list, to free the tensors as soon as it can."""

_TRIM_FROM = 2**20
"""Bytes of a state. Below that, little can be given back."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def recomputed(
    layers: Sequence[Layer], owner: Module, reads: Sequence[Sequence[Tensor]], each_state: bool
) -> list[Layer]:
    """The same steps, which keep only their inputs.

    ``owner`` holds their modules. ``reads`` has each one's weights, and any tensor of the caller's
    that it uses beside its state.

    Unless the caller needs ``each_state``, the first half become one step. Memory peaks in the
    backward pass of the last layer, and they do not need their inputs until later.
    """
    if is_symbolic() and next(owner.buffers(), None) is None:  # It could not restore a buffer.
        return [partial(_checkpointed, layer) for layer in layers]
    if is_traced() or not torch.is_grad_enabled():  # torch.func allows no checkpoint.
        return list(layers)
    snapshot = Snapshot(owner)

    def step(layer: Layer, *read: Sequence[Tensor]) -> Layer:
        return partial(_checkpointed, snapshot.repeatable(layer, chain(*read)))

    steps = [step(partial(_after_trim, f), read) for f, read in zip(layers, reads, strict=True)]
    if each_state or (half := len(steps) // 2) < 2:
        return steps
    return [step(partial(_in_turn, steps[:half]), *reads[:half]), *steps[half:]]


class Snapshot:
    """A module and all below it, as they are in a forward pass, for a checkpoint to run again.

    By the backward pass, the caller may have called ``eval()``, removed a hook, or left a
    ``functional_call``, and a ``spectral_norm`` has moved its buffers on.
    """

    def __init__(self, owner: Module) -> None:
        self.attributes = {module: _copied(vars(module)) for module in owner.modules()}
        self.modes = function_modes()  # Torch leaves them for the backward pass.

    def repeatable(self, function: Callable[..., Any], reads: Iterable[Tensor]) -> Any:
        """``function``, whose later calls see what its first call saw, and change nothing.

        The tensors that it ``reads`` are not copied, so a change to one of them is an error.
        """
        versions = [(each, each._version) for each in reads if not each.is_inference()]
        buffers: dict[Module, dict[str, Any]] | None = None

        def call(*args: Any) -> Any:
            nonlocal buffers
            if buffers is None:
                buffers = {m: _cloned(m._buffers) for m in self.attributes if m._buffers}
                return function(*args)
            if any(tensor._version != version for tensor, version in versions):
                raise RuntimeError(
                    "a weight or an input has been modified by an inplace operation since the "
                    "forward pass, which runs again here; call backward() before you change it"
                )
            return self._repeat(function, args, buffers)

        return call

    def _repeat(self, function: Callable[..., Any], args: Any, buffers: dict[Module, Any]) -> Any:
        present = {module: vars(module) for module in self.attributes}
        try:
            for module, attributes in self.attributes.items():
                restored = attributes | {"_buffers": _cloned(buffers.get(module, {}))}
                object.__setattr__(module, "__dict__", restored)
            with ExitStack() as stack:
                for mode in [each for each in self.modes if each not in function_modes()]:
                    stack.enter_context(mode)
                return function(*args)
        finally:
            for module, attributes in present.items():
                object.__setattr__(module, "__dict__", attributes)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module holds its weights, children and hooks in dicts, which are changed in place."""
    return {name: v.copy() if isinstance(v, dict) else v for name, v in attributes.items()}


def _cloned(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: None if each is None else each.clone() for name, each in buffers.items()}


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
