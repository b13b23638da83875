"""CPU loops. Each ``*_loop`` module is compiled, or read from a cache, on first use."""

from functools import cache
from importlib import import_module
from typing import Any

from pyg_univgnn.backends.numba import (
    bridges,
    cliques,
    hidden,
    local_product,
    matmul,
    product,
    rowwise,
    scores,
    support,
    triangles,
)

__all__ = [
    "bridges",
    "cliques",
    "hidden",
    "local_product",
    "matmul",
    "product",
    "rowwise",
    "runs_on",
    "scores",
    "support",
    "triangles",
]


def runs_on(device: str) -> bool:
    return device == "cpu" and not _config().DISABLE_JIT


@cache
def _config() -> Any:
    return import_module("numba").config
