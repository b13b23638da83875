"""Refuse the tools that rebuild a module from its code, before they fail deep inside it."""

from typing import NoReturn

import torch
from torch.fx import Proxy


def refuse_proxy(module: torch.nn.Module, argument: object) -> None:
    if isinstance(argument, Proxy):
        raise TypeError(
            f"{type(module).__name__} cannot be traced by torch.fx, which to_hetero applies to the "
            f"module that it is given. Give to_hetero a module of your own that calls this one, or "
            f"PyG's Sequential; give torch.fx a Tracer whose is_leaf_module is true of it"
        )


def refuse_script(module: torch.nn.Module) -> NoReturn:
    """A module's ``__prepare_scriptable__``."""
    raise TypeError(
        f"torch.jit.script cannot compile {type(module).__name__}, whose operators run in "
        f"Python. Use torch.compile or torch.export, or save its state_dict with torch.save"
    )
