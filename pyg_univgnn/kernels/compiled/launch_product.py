"""Hand torch's tensors to the compiled matrix product."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.algebra.cost import Census
from pyg_univgnn.kernels.compiled.planes import WIDTH
from pyg_univgnn.kernels.compiled.shares import can_compile, divide, first_rows
from pyg_univgnn.kernels.compiled.threads import run_together
from pyg_univgnn.kernels.memory import empty
from pyg_univgnn.packed.layout import Layout

MAX_NODES = 160
"""Beyond this a factor leaves the cache, and BLAS gains more than moving the channels costs it."""


def is_compiled(census: Census, like: Tensor) -> bool:
    return census.largest <= MAX_NODES and can_compile(like)


def compiled_product(
    layout: Layout, sides: Sequence[tuple[int, ...]], factors: Sequence[Tensor]
) -> Tensor:
    """``sides`` are those of a triangle, and ``factors`` contiguous."""
    rows, channels = factors[0].shape
    missing, operands = -channels % WIDTH, {}
    for side, factor in zip(sides, factors, strict=True):
        operands[min(side)] = (
            (pad(factor, (0, missing)) if missing else factor).numpy(),
            side[0] == 2,
        )
    out = empty(rows, channels + missing)
    run = import_module("pyg_univgnn.kernels.compiled.product").run
    loop = partial(run, *operands[0], *operands[1], out.numpy(), first_rows(layout))
    run_together([partial(loop, spans) for spans in divide(layout, out.size(1))])
    return out[:, :channels].contiguous() if missing else out
