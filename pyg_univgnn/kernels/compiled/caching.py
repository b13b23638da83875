"""Keep compiled loops on disk."""

from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from inspect import getsource
from typing import Any


def cached(loop: Any) -> Any:
    # With no source or no writable folder for the cache, each process compiles for itself.
    with suppress(OSError, RuntimeError):
        # Numba notices changes to the loop's file alone, so the others go into the cache's name.
        used = "".join(getsource(import_module(f"{__package__}.{m}")) for m in ("lanes", "planes"))
        loop.py_func.__qualname__ += "_" + sha256(used.encode()).hexdigest()[:16]
        loop.enable_caching()
    return loop
