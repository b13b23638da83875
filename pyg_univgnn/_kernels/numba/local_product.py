"""Products within each channel, on the pairs of a support.

``local_terms`` finds the nodes k that are near both i and j. The loop here says what to do with
them, for (i, j) and (j, i) at once.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit
from torch import Tensor

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import fill, inner, load, store
from pyg_univgnn._kernels.numba.local_terms import END, Pair, Tables, rows_of, run_loop, visit
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers, as_array, narrowed
from pyg_univgnn._kernels.numba.threads import threaded

Factors = tuple[Floats, bool, Floats, bool, Floats]
"""The factors a and b, each followed by whether it is read as its transpose, and the result."""


def accepts(step: LocalStep) -> bool:
    return step.is_matrix_product


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    a, b = ((as_array(operands[place]), transposed) for place, transposed in step.factors)
    out = empty(*a[0].shape)
    run_loop(product, support, out.size(1), (*a, *b, out.numpy()))
    return narrowed(out, operands[0].size(1))


@inner
def _places(ik: int, jk: int, flip: bool, transposed: Integers, width: int) -> tuple[int, int]:
    """Return where two pairs start in a factor, which may be read as its transpose."""
    if flip:
        return transposed[np.uint64(ik)] * width, transposed[np.uint64(jk)] * width
    return ik * width, jk * width


@inner
def _multiply(
    arguments: tuple[Factors, Integers], pair: Pair, terms: Integers, t: int, lane: int
) -> None:
    """Write two vectors of channels, which share their look-ups, or the one that is left."""
    (a, flip_a, b, flip_b, out), transposed = arguments
    _, _, ij, ji, row_i, row_j, owns_i, owns_j = pair
    width, low, high = out.shape[1], 2 * lane, 2 * lane + WIDTH
    forth = back = forth_high = back_high = fill(0)
    while terms[np.uint64(t)] != END:
        (ik, jk), t = rows_of(terms[np.uint64(t)], row_i, row_j), t + 1
        a_ik, a_jk = _places(ik, jk, flip_a, transposed, width)
        b_ik, b_jk = _places(ik, jk, flip_b, transposed, width)
        forth = forth + load(a, a_ik + low) * load(b, b_jk + low)
        back = back + load(a, a_jk + low) * load(b, b_ik + low)
        if high < width:
            forth_high = forth_high + load(a, a_ik + high) * load(b, b_jk + high)
            back_high = back_high + load(a, a_jk + high) * load(b, b_ik + high)
    for is_owned, row, first, second in (
        (owns_i, ij, forth, forth_high),
        (owns_j, ji, back, back_high),
    ):
        if is_owned:
            store(out, row * width + low, first)
            if high < width:
                store(out, row * width + high, second)


@threaded
@njit(no_cpython_wrapper=True)
def product(share: int, factors: Factors, tables: Tables) -> None:
    """Set ``out_ij = sum_k a_ik b_jk``."""
    # Half of the width gives half of the lanes, and each call then takes two vectors.
    visit(_multiply, (factors, tables[0][2]), factors[0].shape[1] // 2, share, tables)
