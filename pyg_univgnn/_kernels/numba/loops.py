"""Import a module of compiled loops on first use, since importing Numba takes a while."""

from functools import cache
from importlib import import_module
from typing import Any


@cache
def loops(kernel: str) -> Any:
    return import_module(f"{__package__}.{kernel}_loop")
