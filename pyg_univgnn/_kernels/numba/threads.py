"""Run the shares of a compiled loop side by side, on torch's own threads where it lends them.

Those threads spin for milliseconds after each of torch's operations, and would take cores away
from any others.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch


def run_shares(loop: Callable[..., int], count: int, *arguments: object) -> None:
    """Call a ``threaded`` loop on the arguments, once for each of ``count`` shares."""
    parallel_for = _parallel_for() if count > 1 else 0
    if parallel_for or count <= 1:
        finished = loop(parallel_for, 0, count, *arguments)
    else:
        # Threads that end with the call leave nothing for a forked DataLoader worker to miss.
        with ThreadPoolExecutor(count) as pool:
            finished = sum(pool.map(lambda s: loop(0, s, s + 1, *arguments), range(count)))
    if finished < count:
        raise MemoryError("a compiled loop of pyg_univgnn found no memory for its tables")


@cache
def _parallel_for() -> int:
    """Return the address of ``torch_parallel_for``, or 0. Torch's C interface has it since 2.10."""
    for library in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        if library.suffix in (".so", ".dylib", ".dll"):
            function = getattr(ctypes.CDLL(str(library)), "torch_parallel_for", 0)
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0
