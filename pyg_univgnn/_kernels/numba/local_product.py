"""Products within each channel, on the pairs of a support.

``local_terms`` finds the nodes k that are near both i and j. The loops here say what to do with
them, for one vector of channels, and for (i, j) and (j, i) at once.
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
from pyg_univgnn._kernels.numba.loops import Floats, Integers, as_array, narrowed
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
def _multiply(
    arguments: tuple[Factors, Integers], pair: Pair, terms: Integers, t: int, lane: int
) -> None:
    (a, flip_a, b, flip_b, out), transposed = arguments
    _, _, ij, ji, row_i, row_j, owns_i, owns_j = pair
    width, forth, back = out.shape[1], fill(0), fill(0)
    while terms[np.uint64(t)] != END:
        (ik, jk), t = rows_of(terms[np.uint64(t)], row_i, row_j), t + 1
        ki, kj = transposed[np.uint64(ik)], transposed[np.uint64(jk)]
        if owns_i:
            left, right = ki if flip_a else ik, kj if flip_b else jk
            forth = forth + load(a, left * width + lane) * load(b, right * width + lane)
        if owns_j:
            left, right = kj if flip_a else jk, ki if flip_b else ik
            back = back + load(a, left * width + lane) * load(b, right * width + lane)
    if owns_i:
        store(out, ij * width + lane, forth)
    if owns_j:
        store(out, ji * width + lane, back)


@threaded
@njit(no_cpython_wrapper=True)
def product(share: int, factors: Factors, tables: Tables) -> None:
    """Set ``out_ij = sum_k a_ik b_jk``."""
    visit(_multiply, (factors, tables[0][2]), factors[0].shape[1], share, tables)
