"""The compiled sums over the nodes that are near both ends of listed pairs."""

import numpy as np
from numba import njit
from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import add_to, load
from pyg_univgnn._kernels.numba.local_terms import cuts_for, matrices_of, note_row
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers, as_array, narrowed
from pyg_univgnn._kernels.numba.threads import run_shares, threaded


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    factors = as_array(x), as_array(b)
    out = empty(len(b) if sends else index.size(1), factors[1].shape[1]).zero_()
    cuts = cuts_for(support.original, out.size(1))
    tables = index.contiguous().numpy(), *matrices_of(support), cuts
    run_shares(bridges, len(cuts) - 1, sends, (*factors, out.numpy()), tables)
    return narrowed(out, b.size(1))


@threaded
@njit(no_cpython_wrapper=True)
def bridges(
    share: int, sends: bool, arrays: tuple[Floats, ...], tables: tuple[Integers, ...]
) -> None:
    """Add ``x_ik b_jk`` to ``out_m``, or if it ``sends``, ``x_m b_jk`` to ``out_ik``.

    The sum runs over the columns m = (i, j) of the index whose i the share owns, and over each k
    near both i and j. ``local_terms`` explains the pivots.
    """
    (x, b, out), (index, pairs, nodes, cuts) = arrays, tables
    width, size = out.shape[1], nodes.shape[1]
    # The columns of each pivot are chained together, so that its row is noted only once.
    heads, following = np.full(size, -1), np.empty(index.shape[1], np.int64)
    for m in range(index.shape[1] - 1, -1, -1):
        i, j = index[0, m], index[1, m]
        if cuts[share] <= i < cuts[share + 1]:
            # Rows of like length are not worth leaving the columns' order for.
            pivot = i if 2 * nodes[1, i] >= nodes[1, j] else j
            following[m], heads[pivot] = heads[pivot], m
    noted = np.full(size, -1)
    for pivot in range(size):
        m, first, length = heads[pivot], nodes[0, pivot], np.uint64(nodes[1, pivot])
        if m >= 0:
            note_row(pairs, nodes, noted, pivot)
        while m >= 0:
            is_i, other = index[0, m] == pivot, index[0, m] + index[1, m] - pivot
            for walked in range(nodes[0, other], nodes[0, other] + nodes[1, other]):
                found = noted[np.uint64(pairs[1, np.uint64(walked)])]
                if np.uint64(found - first) < length:
                    ik, jk = (found, walked) if is_i else (walked, found)
                    to, read = (ik * width, m * width) if sends else (m * width, ik * width)
                    for lane in range(0, width, WIDTH):
                        add_to(out, to + lane, load(x, read + lane) * load(b, jk * width + lane))
            m = following[m]
