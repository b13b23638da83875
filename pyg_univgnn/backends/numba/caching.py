"""Keep compiled loops on disk."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib import import_module
from inspect import getsource
from typing import Any

from numba.core.errors import NumbaError

_SHARED = "activations", "lanes", "matrices", "moments", "planes", "schedule"


def cached(loop: Any, *modules: str) -> Any:
    # With no source or no writable folder for the cache, each process compiles for itself.
    with suppress(OSError, RuntimeError):
        # Numba notices changes to the loop's file alone, so the others go into the cache's name.
        modules += tuple(f"{__package__}.{name}" for name in _SHARED)
        used = "".join(getsource(import_module(name)) for name in modules)
        loop.py_func.__qualname__ += "_" + sha256(used.encode()).hexdigest()[:16]
        loop.enable_caching()
        loop.compile = partial(_naming_the_cache, loop.compile, loop.stats.cache_path)
    return loop


def _naming_the_cache(compile_loop: Callable[[Any], Any], folder: str, signature: Any) -> Any:
    """Numba reads and writes the cache here. A file's damage can surface as any kind of error."""
    try:
        return compile_loop(signature)
    except NumbaError:
        raise  # The loop itself does not compile.
    except Exception as error:
        raise RuntimeError(
            f"pyg_univgnn's cache of compiled kernels is damaged or cannot be written ({error!r}). "
            f"Delete the folder {folder} and run again, or set NUMBA_CACHE_DIR to another one"
        ) from error
