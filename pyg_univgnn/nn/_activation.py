"""Resolve an activation, and refuse one that cannot be recomputed tile by tile."""

import warnings
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.resolver import activation_resolver

from pyg_univgnn._kernels.pointwise import Activation, OnCopy


def resolve_name(name: str, **options: Any) -> Activation:
    """Return the activation of that name: one of PyG's, or the cosine."""
    return torch.cos if name == "cos" else activation_resolver(name, **options)


def find_activation(act: str | Activation) -> Activation:
    """Return the function for a name that PyG resolves, for ``"cos"``, or for a callable."""
    try:
        function = resolve_name(act) if isinstance(act, str) else act
    except (TypeError, ValueError) as error:
        raise ValueError(f"act is {act!r}, which PyG cannot build: {error}") from None
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"act is {act!r}, expected a name, a function or a module instance")
    return function


def resolve_activation(act: str | Activation) -> Activation:
    """Return what :func:`find_activation` does, once a probe shows it is fixed and pointwise."""
    function = find_activation(act)
    # The probe must neither disturb the caller's random numbers nor depend on their modes.
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        probe = deepcopy(function).train() if isinstance(function, torch.nn.Module) else function
        if fault := _fault(probe):
            raise ValueError(
                f"act is {act!r}, which {fault}; the hidden tensor is recomputed in tiles, so it "
                f"needs a fixed pointwise function such as 'relu', 'sigmoid' or 'cos'"
            )
        # A function that writes to its input is given a copy.
        sample = _sample()
        probe(sample)
        return OnCopy(function) if sample._version else function


def _sample() -> Tensor:
    return torch.linspace(-4, 4, 24, dtype=torch.float32).view(4, 6).clone()


def _fault(act: Activation) -> str | None:
    """Return why the function cannot be computed again in tiles, or None if it can."""
    if isinstance(act, torch.nn.Module) and list(act.parameters()):
        return "has parameters"
    state = torch.get_rng_state()
    try:
        together = act(_sample())
        alone = torch.cat([act(entry.clone()) for entry in _sample().view(-1, 1, 1)])
        tracked = act(_sample().requires_grad_().clone())
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return f"cannot be applied entry by entry ({error})"
    if not isinstance(tracked, Tensor) or not tracked.requires_grad:
        return "has no gradient"
    if together.requires_grad:
        return "has parameters"
    if not torch.equal(state, torch.get_rng_state()):
        return "is random"
    if together.shape != _sample().shape or not torch.allclose(
        together.flatten(), alone.flatten(), rtol=1e-4, atol=1e-5, equal_nan=True
    ):
        return "is not pointwise"
    return None
