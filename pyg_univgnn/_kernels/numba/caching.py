"""Keep compiled loops on disk. A loop that cannot be read or written there is just compiled."""

import pickle
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from inspect import getsource
from typing import Any

from numba import __version__
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_SHARED = "activations caching lanes local_terms loops matrices moments schedule threads"
"""The modules that any loop may compile parts from."""


def cached(loop: Any, *modules: str) -> Any:
    """Return the compiled loop with a cache, which a change to one of ``modules`` invalidates."""
    with suppress(Exception):  # There may be no source, or no writable folder.
        # Numba notices changes to the loop's file alone, so the others go into the cache's name.
        modules += tuple(f"{__package__}.{name}" for name in _SHARED.split())
        used = "".join(getsource(import_module(name)) for name in modules)
        loop.py_func.__qualname__ += "_" + sha256(used.encode()).hexdigest()[:16]
        loop._cache = _Cache(loop.py_func)
    return loop


class _Cache(FunctionCache):
    """Numba's cache, with a checksum of each file's contents and of what they were compiled for.

    Without it, Numba would run damaged machine code, or an older file that a failed write left.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            key = self._index_key(signature, context.codegen())
            checksum, code = self._cache_file.load(key) or (None, b"")
            if checksum == self._checksum(key, code):
                return self._impl.rebuild(context, pickle.loads(code))
        except Exception:  # Damage can surface as any error. A new index lets the cache heal.
            with suppress(OSError):
                self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            if self._impl.check_cachable(compiled):
                key = self._index_key(signature, compiled.codegen)
                code = dumps(self._impl.reduce(compiled))
                self._cache_file.save(key, (self._checksum(key, code), code))

    def _checksum(self, key: Any, code: bytes) -> bytes:
        purpose = __version__, self._impl.locator.get_source_stamp(), key
        return sha256(repr(purpose).encode() + code).digest()
