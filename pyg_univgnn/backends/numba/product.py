"""Hand torch's tensors to the compiled matrix product."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.algebra.contraction import Contraction
from pyg_univgnn.algebra.cost import Census
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.backends.memory import empty
from pyg_univgnn.backends.numba.planes import WIDTH
from pyg_univgnn.backends.numba.shares import divide, first_rows
from pyg_univgnn.backends.numba.threads import run_together
from pyg_univgnn.data.layout import Layout

MAX_NODES = 160
"""Beyond this a factor leaves the cache, and BLAS gains more than moving the channels costs it."""


def accepts(step: Contraction, census: Census) -> bool:
    """The product of two matrices, either of them transposed or not."""
    sides = sorted(sorted(each.axes) for each in step.operands)
    return step.rank == 2 and sides == [[0, 2], [1, 2]] and census.largest <= MAX_NODES


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    rows, channels = operands[0].shape
    missing, factors = -channels % WIDTH, {}
    for (_, axes), values in zip(step.operands, operands, strict=True):
        values = pad(values.detach(), (0, missing)) if missing else values.detach()
        factors[min(axes)] = values.contiguous().numpy(), axes[0] == 2
    out = empty(rows, channels + missing)
    loop = import_module("pyg_univgnn.backends.numba.product_loop").run
    loop = partial(loop, *factors[0], *factors[1], out.numpy(), first_rows(layout))
    run_together([partial(loop, spans) for spans in divide(layout, out.size(1))])
    return out[:, :channels]


def price(pricer: Pricer, step: Contraction, channels: int) -> int:
    """The bytes of the padded copies."""
    return pricer.size(2, 3 * (channels + -channels % WIDTH)) if channels % WIDTH else 0
