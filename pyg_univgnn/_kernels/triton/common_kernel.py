"""What every kernel begins with."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """Compiled once for all sizes, strides and alignments.

    If it knew that rows are aligned, Triton would give a thread four channels, and share each tile
    among threads.
    """
    parameters = signature(function).parameters.values()
    names = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def program(last: tl.tensor, channels: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Its task, and its channels along the last of three axes. Both have 64 bits."""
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
    """A row of ``grid.tiles``. A graph's size and a tile's number fit 32 bits."""
    row = tiles + 4 * task
    n, number = tl.load(row).to(tl.int32), tl.load(row + 3).to(tl.int32)
    return n, tl.load(row + 1), tl.load(row + 2), number
