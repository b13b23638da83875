"""The decorator of the Triton kernels, and the first steps that they all take."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """Return the function as a kernel that is compiled once for all sizes, strides and alignments.

    If Triton knew that rows are aligned, it would give a thread four channels, and share each tile
    among threads.
    """
    parameters = signature(function).parameters.values()
    names = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def program(last: tl.tensor, channels: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Return this program's task, and its channels as ``[1, 1, LANES]``. Both have 64 bits."""
    number, groups = last - tl.program_id(0).to(tl.int64), (channels + LANES - 1) // LANES
    return number // groups, number % groups * LANES + tl.arange(0, LANES)[None, None, :]


@triton.jit
def lane_offsets(channel: tl.tensor, channels: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return where in a row each thread reads. Past the last channel, that one is read again.

    Unless it is told that they are contiguous, Triton 3.6 spreads a warp over several rows. The
    claim may be false, which is harmless only while no load is vectorised; a test checks that.
    """
    lane = tl.max_contiguous(tl.minimum(channel, channels - 1), [1, 1, channel.shape[2]])
    # With a step of 1, the compiler drops the product, and this second claim with it.
    return tl.max_contiguous(lane * step, [1, 1, channel.shape[2]])


@triton.jit
def read_tile(tiles: tl.tensor, task: tl.tensor) -> tl.tuple:
    """Return a row of ``grid.tiles``. A graph's size and a tile's number fit 32 bits."""
    row = tiles + 4 * task
    n, number = tl.load(row).to(tl.int32), tl.load(row + 3).to(tl.int32)
    return n, tl.load(row + 1), tl.load(row + 2), number
