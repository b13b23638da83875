"""The compiled sums ``a_ij b_ik c_kj`` over each node's triangles of local pairs.

The loops compute them as ``out_i = sum_j b_ij sum_k a_ik c_jk``, which reads no transposed factor.
"""

import numpy as np
from numba import njit
from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import add_to, fill, inner, load, store
from pyg_univgnn._kernels.numba.local_terms import END, Pair, Tables, rows_of, run_loop, visit
from pyg_univgnn._kernels.numba.loops import Floats, Integers, as_array, narrowed
from pyg_univgnn._kernels.numba.threads import threaded

Arrays = tuple[Floats, ...]


def run(support: Support, *operands: Tensor) -> Tensor:
    a, b, c = map(as_array, operands)
    out = empty(support.num_rows(1), a.shape[1])
    run_loop(triangle_sums, support, a.shape[1], (a, b, c, out.numpy()))
    return narrowed(out, operands[0].size(1))


def gradient(support: Support, grad: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    inputs = tuple(map(as_array, (grad, *operands)))
    outs = [empty(*operand.shape) for operand in inputs[1:]]
    run_loop(triangle_gradients, support, outs[0].size(1), (*inputs, *map(Tensor.numpy, outs)))
    return tuple(narrowed(out, grad.size(1)) for out in outs)


@inner
def _add_sums(arrays: Arrays, pair: Pair, terms: Integers, t: int, lane: int) -> None:
    (a, b, c, out), (i, j, ij, ji, row_i, row_j, owns_i, owns_j) = arrays, pair
    width, forth, back = out.shape[1], fill(0), fill(0)
    while terms[np.uint64(t)] != END:
        (ik, jk), t = rows_of(terms[np.uint64(t)], row_i, row_j), t + 1
        ik, jk = ik * width + lane, jk * width + lane
        if owns_i:
            forth = forth + load(a, ik) * load(c, jk)
        if owns_j:
            back = back + load(a, jk) * load(c, ik)
    if owns_i:
        add_to(out, i * width + lane, load(b, ij * width + lane) * forth)
    if owns_j:
        add_to(out, j * width + lane, load(b, ji * width + lane) * back)


@threaded
@njit(no_cpython_wrapper=True)
def triangle_sums(share: int, arrays: Arrays, tables: Tables) -> None:
    """Write ``out``, the last of the arrays a, b, c and out."""
    out, cuts = arrays[3], tables[2]
    out[cuts[share] : cuts[share + 1]] = 0
    visit(_add_sums, arrays, out.shape[1], share, tables)


@inner
def _add_gradients(arrays: Arrays, pair: Pair, terms: Integers, t: int, lane: int) -> None:
    grad, a, b, c, grad_a, grad_b, grad_c = arrays
    i, j, ij, ji, row_i, row_j, owns_i, owns_j = pair
    width, forth, back = grad.shape[1], fill(0), fill(0)
    grad_i, grad_j = load(grad, i * width + lane), load(grad, j * width + lane)
    weight_ij, weight_ji = grad_i * load(b, ij * width + lane), grad_j * load(b, ji * width + lane)
    while terms[np.uint64(t)] != END:
        (ik, jk), t = rows_of(terms[np.uint64(t)], row_i, row_j), t + 1
        ik, jk = ik * width + lane, jk * width + lane
        a_ik, a_jk, c_ik, c_jk = load(a, ik), load(a, jk), load(c, ik), load(c, jk)
        forth, back = forth + a_ik * c_jk, back + a_jk * c_ik
        if owns_i:
            add_to(grad_a, ik, weight_ij * c_jk)
            add_to(grad_c, ik, weight_ji * a_jk)
        if owns_j:
            add_to(grad_a, jk, weight_ji * c_ik)
            add_to(grad_c, jk, weight_ij * a_ik)
    if owns_i:
        store(grad_b, ij * width + lane, grad_i * forth)
    if owns_j:
        store(grad_b, ji * width + lane, grad_j * back)


@threaded
@njit(no_cpython_wrapper=True)
def triangle_gradients(share: int, arrays: Arrays, tables: Tables) -> None:
    """Write the last three of the arrays: the gradient of out; a, b and c; and their gradients."""
    firsts, cuts = tables[0][0], tables[2]
    start, stop = np.searchsorted(firsts, cuts[share]), np.searchsorted(firsts, cuts[share + 1])
    arrays[4][start:stop] = 0
    arrays[6][start:stop] = 0
    visit(_add_gradients, arrays, arrays[0].shape[1], share, tables)
