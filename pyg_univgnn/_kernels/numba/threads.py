"""Run the shares of a compiled loop side by side, on torch's own threads where it lends them.

Those threads spin for milliseconds after each of torch's operations, and would take cores away
from any others. Compiled code starts them: through Python, each would wait for the GIL twice, for
as long as a small loop takes.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.loops import Integers
from pyg_univgnn._kernels.numba.shares import Shares

Loop = Callable[..., int]
"""What :func:`threaded` returns."""

_INDEX = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_INDEX, _INDEX, cgutils.voidptr_t])
_PARALLEL_FOR = ir.FunctionType(
    ir.IntType(32), [_INDEX, _INDEX, _INDEX, _TASK.as_pointer(), cgutils.voidptr_t]
)


def run_shares(loop: Loop, count: int, *arguments: object) -> None:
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


def threaded(loop: Any, *modules: str) -> Loop:
    """Return what ``run_shares`` calls, for a compiled loop whose first argument is its share.

    ``modules`` are as in :func:`cached`.
    """
    # Each loop gets a copy of `_entry` that finds it as a global: Numba would cache no closure.
    entry = FunctionType(_entry.__code__, globals() | {"_loop": loop})
    entry.__qualname__ = loop.__name__
    return cached(njit(nogil=True)(entry), loop.py_func.__module__, *modules)


@njit(inline="always")
def spans_of(shares: Shares, share: int) -> Integers:
    spans, cuts = shares
    return spans[cuts[share] : cuts[share + 1]]


_loop: Any = None


def _entry(parallel_for: int, start: int, stop: int, *arguments: Any) -> int:
    """Return how many of these shares finished. If ``parallel_for`` is 0, this thread runs all."""
    return _launch(_loop, parallel_for, start, stop, arguments)


@intrinsic
def _launch(_: Any, loop: Any, parallel_for: Any, start: Any, stop: Any, arguments: Any) -> Any:
    kinds = types.int64, *arguments
    loop.dispatcher.compile(kinds)
    compiled = loop.dispatcher.overloads[kinds]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([compiled.library])
        # The task is a C function of a range of shares, and of a counter followed by the arguments.
        state = cgutils.make_anonymous_struct(builder, [_INDEX(0), values[4]])
        state = cgutils.alloca_once_value(builder, state)
        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("share"))
        task.linkage, inside = "internal", ir.IRBuilder(task.append_basic_block())
        seen = inside.bitcast(task.args[2], state.type)
        finished, packed = (cgutils.gep_inbounds(inside, seen, 0, field) for field in range(2))
        unpacked = cgutils.unpack_tuple(inside, inside.load(packed))
        with cgutils.for_range(inside, task.args[1], start=task.args[0]) as share:
            call = compiled.fndesc, compiled.signature, [share.index, *unpacked]
            is_done = context.call_internal_no_propagate(inside, *call)[0].is_ok
            inside.atomic_rmw("add", finished, inside.zext(is_done, _INDEX), "monotonic")
        inside.ret_void()
        shares, address = values[2:4], builder.bitcast(state, cgutils.voidptr_t)
        with builder.if_else(cgutils.is_not_null(builder, values[1])) as (several, alone):
            with several:
                start_all = builder.inttoptr(values[1], _PARALLEL_FOR.as_pointer())
                builder.call(start_all, [*shares, _INDEX(1), task, address])
            with alone:
                builder.call(task, [*shares, address])
        return builder.load(cgutils.gep_inbounds(builder, state, 0, 0))

    return types.int64(loop, *[types.int64] * 3, arguments), emit
