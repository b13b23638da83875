"""A model may be given an *encoder* in the place of a width, and then passes that input through it.

An encoder is any module that has ``out_channels``, such as ``Categories``, or PyG's ``MLP`` and
``PositionalEncoding``.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

ARGUMENTS = {"in_channels": "x", "edge_dim": "edge_attr", "graph_dim": "graph_attr"}
"""For each width, the argument of ``forward`` that it describes."""


def take_encoder(model: Module, option: str, given: Any) -> Any:
    """Return the width that was given, or that of an encoder, which the model then holds."""
    if not isinstance(given, Module):
        return given
    if not hasattr(given, "out_channels"):
        raise TypeError(
            f"{option} is a {type(given).__name__}, expected an integer, or a module whose "
            f"out_channels is one, such as Categories; set that attribute on yours"
        )
    model.add_module(_attribute(option), given)
    return given.out_channels


def encoder_of(model: Module, option: str) -> Module | None:
    """Return the module that was given as this option, if any."""
    held: Mapping[str, Module | None] = model._modules
    return held.get(_attribute(option)) if option in ARGUMENTS else None


def encode(model: Module, option: str, value: Any) -> Any:
    """Return an argument after its encoder. All but a tensor is left to the checks that follow."""
    encoder = encoder_of(model, option)
    return encoder(value) if encoder is not None and isinstance(value, Tensor) else value


def _attribute(option: str) -> str:
    return f"encoder_of_{ARGUMENTS[option]}"
