"""Run tasks that release the GIL side by side, on torch's own threads where it lends them.

Those threads spin for milliseconds after each of torch's operations, and would take cores away
from any others.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def run_shares(loop: Callable[..., int], count: int, *arguments: object) -> None:
    """Of a ``threaded`` loop."""

    def run(parallel_for: int | None, start: int, stop: int) -> None:
        if loop(parallel_for, start, stop, *arguments) < stop - start:
            raise MemoryError("a compiled loop of pyg_univgnn found no memory for its tables")

    if count > 1 and (parallel_for := _parallel_for()) is not None:
        run(ctypes.c_void_p.from_buffer(parallel_for).value, 0, count)
    else:
        run_together([partial(run, 0, share, share + 1) for share in range(count)])


def run_together(tasks: Sequence[Callable[[], None]]) -> None:
    if len(tasks) <= 1:
        for task in tasks:
            task()
    elif (parallel_for := _parallel_for()) is not None:
        _run_on_torchs_threads(parallel_for, tasks)
    else:
        # Threads that end with the call leave nothing for a forked DataLoader worker to miss.
        with ThreadPoolExecutor(len(tasks)) as pool:
            for future in [pool.submit(task) for task in tasks]:
                future.result()


@cache
def _parallel_for() -> Any:
    """From torch's stable C interface, which has it since 2.10."""
    for library in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        if library.suffix in (".so", ".dylib", ".dll"):
            return getattr(ctypes.CDLL(str(library)), "torch_parallel_for", None)
    return None


def _run_on_torchs_threads(
    parallel_for: Callable[..., int], tasks: Sequence[Callable[[], None]]
) -> None:
    finished: list[None] = []
    errors: list[BaseException] = []

    def run(start: int, stop: int, _: object) -> None:
        try:
            finished.extend(task() for task in tasks[start:stop])
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    start, stop, grain_size = map(ctypes.c_int64, (0, len(tasks), 1))
    parallel_for(start, stop, grain_size, _Callback(run), None)
    if len(finished) < len(tasks):
        # Only a signal can stop a task before its error is caught.
        raise errors[0] if errors else KeyboardInterrupt
