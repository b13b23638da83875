"""Save memory by running steps again in the backward pass, in place of storing what they compute.

Torch's ``checkpoint`` does that. This file adds that the second run sees the modules as the first
did, which torch leaves to its caller.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable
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
from pyg_univgnn._tensor.entries import check_alike
from pyg_univgnn.tensor import GraphTensor

State = tuple[GraphTensor, ...]

Layer = Callable[[int, State], State]
"""Takes a layer's number and the state before it, and returns the state after it."""

_TRIM_FROM = 2**20
"""The bytes of a state from which freed memory is worth giving back to the system."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def recomputed(layer: Layer, owner: Module, reads: list[list[Tensor]], each_state: bool) -> Layer:
    """Return a function like ``layer`` that keeps only its input for the backward pass.

    Memory peaks in the backward pass of the last layer, when the first layers do not need their
    inputs yet. So unless the caller reads ``each_state``, the first half keep only one input: each
    of them hands the state on as it is, and the last of them then runs them all.

    Args:
        layer: It is called for each layer in turn.
        owner: Holds the modules that the layers call.
        reads: For each layer, its weights and any other tensor of the caller's that it uses.
        each_state: Whether every call must return the state after its own layer.
    """
    if is_symbolic() and next(owner.buffers(), None) is None:  # A compiler cannot restore buffers.
        return lambda place, state: _checkpointed(partial(layer, place), state)
    if is_traced() or not torch.is_grad_enabled():  # torch.func allows no checkpoint.
        return layer
    snapshot, half = Snapshot(owner), 0 if each_state else len(reads) // 2
    steps = [
        snapshot.repeatable(partial(_after_trim, layer, place), tensors)
        for place, tensors in enumerate(reads)
    ]

    def first_half(state: State) -> State:
        for step in steps[:half]:
            state = _checkpointed(step, state)
        return state

    def run(place: int, state: State) -> State:
        if half < 2 or place >= half:
            return _checkpointed(steps[place], state)
        if place < half - 1:
            return state
        return _checkpointed(snapshot.repeatable(first_half, chain(*reads[:half])), state)

    return run


def call_block(block: Module, x: GraphTensor, weight: GraphTensor | None) -> GraphTensor:
    """Return a block's output, unless it would silently stop all training below it.

    A reentrant checkpoint does that, since it looks for gradients only in plain tensors.
    """
    out = block(x) if weight is None else block(x, weight=weight)
    if not isinstance(out, GraphTensor):
        raise TypeError(f"a block returned a {type(out).__name__}, expected a GraphTensor")
    if is_traced():
        return out
    check_alike([x, out])
    if x.values.requires_grad and not out.values.requires_grad:
        raise RuntimeError(
            f"no gradient passes through the block {type(block).__name__}. If it is a checkpoint, "
            f"give that use_reentrant=False. If this is meant, freeze the layers before it"
        )
    return out


def in_turns(
    answer: Callable[[Tensor], Tensor], queries: Tensor, at_once: int, owner: Module, reader: Module
) -> Tensor:
    """Return ``answer(queries)``, computed for so many columns at once that memory stays bounded.

    ``owner`` holds the modules that ``answer`` calls, and ``reader`` the weights that it reads.
    """
    if is_traced() or queries.size(1) <= at_once:
        return answer(queries)
    snapshot, weights = Snapshot(owner), list(reader.parameters())
    answers = [
        checkpoint(snapshot.repeatable(answer, weights), part, use_reentrant=False)
        for part in queries.split(at_once, dim=1)
    ]
    return torch.cat(answers)


class Snapshot:
    """A module and all below it, as they are in a forward pass, for a checkpoint to run again.

    By the backward pass, the caller may have called ``eval()``, removed a hook, or left a
    ``functional_call``, and a ``spectral_norm`` has moved its buffers on.
    """

    def __init__(self, owner: Module) -> None:
        self.attributes = {module: _copied(vars(module)) for module in owner.modules()}
        self.modes = function_modes()  # Torch switches them off in a backward pass.

    def repeatable(self, function: Callable[..., Any], reads: Iterable[Tensor]) -> Any:
        """Return ``function``, whose later calls see what its first saw, and change nothing.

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


def _checkpointed(step: Callable[[State], State], state: State) -> State:
    """Return ``step(state)``. Torch follows only plain tensors into and out of a checkpoint."""
    wrappers = [
        partial(GraphTensor, tensor.order, _graphs=tensor._graphs, _support=tensor._support)
        for tensor in state
    ]

    def wrap(values: Iterable[Tensor]) -> State:
        return tuple(wrapper(rows) for wrapper, rows in zip(wrappers, values, strict=True))

    def on_values(*values: Tensor) -> list[Tensor]:
        return [tensor.values for tensor in step(wrap(values))]

    return wrap(checkpoint(on_values, *(tensor.values for tensor in state), use_reentrant=False))


def _after_trim(layer: Layer, place: int, state: State) -> State:
    """Run a layer after giving freed memory back to the system.

    Small blocks get between the freed tensors of the layer before, and glibc then neither reuses
    those nor releases them. The process would keep three quarters of what storing all steps takes.
    """
    values = state[0].values
    if _malloc_trim is not None and values.is_cpu and values.nbytes >= _TRIM_FROM:
        _malloc_trim(0)
    return layer(place, state)
