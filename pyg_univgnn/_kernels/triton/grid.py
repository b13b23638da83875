"""How a kernel's work is shared among programs.

A program is one warp, and each of its threads has one channel. So a row is read in one transaction,
and a tile of rows lies in each thread's own registers. No two programs write the same entry.
"""

from importlib import import_module

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import table

LANES = 32

MAX_PROGRAMS = 2**31 - 1
"""CUDA's limit on the first axis of a grid. That on the others is only 65535."""

OPTIONS = {"num_warps": 1, "enable_fp_fusion": True}
"""Whether Triton fuses products with sums by default depends on its version."""


def launch(name: str, tasks: int, channels: int, out: Tensor, *args: object, **fixed: int) -> None:
    """Run a program for each task and each ``LANES`` channels, on the device of ``out``."""
    kernel = import_module(f"pyg_univgnn._kernels.triton.{name}_kernel").run
    with torch.cuda.device_of(out):
        # Programs count down, so that the largest graphs start first.
        for last in range(tasks * blocks(channels, LANES) - 1, -1, -MAX_PROGRAMS):
            grid = (min(last + 1, MAX_PROGRAMS),)
            kernel[grid](last, channels, out, *args, **fixed, LANES=LANES, **OPTIONS)


def blocks(length: int, side: int) -> int:
    """Return how many blocks of this side cover the length."""
    return -(-length // side)


def count_tiles(census: Census, side: int, order: int) -> int:
    return sum(count * blocks(n, side) ** order for n, count in census.groups)


@table
def tiles(layout: Layout, side: int, order: int) -> Tensor:
    """Return a row for each tile: its graph's size, first node and first pair, and its number."""
    sizes, total = layout.sizes, count_tiles(layout.census, side, order)
    counts = torch.stack([sizes, sizes**2, ((sizes + side - 1) // side) ** order])
    graphs = torch.cat([counts[:1], counts.cumsum(1) - counts]).T
    rows = graphs.repeat_interleave(counts[2], dim=0, output_size=total).contiguous()
    rows[:, 3] = torch.arange(total, device=sizes.device) - rows[:, 3]
    return rows
