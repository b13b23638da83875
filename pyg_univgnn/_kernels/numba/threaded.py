"""Start a compiled loop on several threads from compiled code.

Through Python, each thread would wait for the GIL twice, for as long as a small loop takes.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.loops import Integers
from pyg_univgnn._kernels.numba.shares import Shares

_INDEX = ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_INDEX, _INDEX, cgutils.voidptr_t])
_PARALLEL_FOR = ir.FunctionType(
    ir.IntType(32), [_INDEX, _INDEX, _INDEX, _TASK.as_pointer(), cgutils.voidptr_t]
)


def threaded(loop: Any) -> Callable[..., int]:
    """Return what ``run_shares`` calls, for a compiled loop whose first argument is its share."""
    # Each loop gets a copy of `_entry` that finds it as a global: Numba would cache no closure.
    entry = FunctionType(_entry.__code__, globals() | {"_loop": loop})
    entry.__qualname__ = loop.__name__
    return cached(njit(nogil=True)(entry), loop.py_func.__module__)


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
