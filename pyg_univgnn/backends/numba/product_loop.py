"""The matrix product within each channel, with channels last and graphs of any sizes."""

from typing import Any

from numba import njit

from pyg_univgnn.backends.numba.caching import cached
from pyg_univgnn.backends.numba.lanes import fill, load, store
from pyg_univgnn.backends.numba.planes import WIDTH


@cached
@njit(nogil=True, _nrt=False)
def run(a: Any, flip_a: bool, b: Any, flip_b: bool, out: Any, first_rows: Any, spans: Any) -> None:
    """``out_ij = sum_k a_ik b_jk``, where a flipped factor is read as its transpose.

    ``spans`` holds rows of ``(graph, n, first i, last i + 1)``. Two by two entries at a time fill
    the registers of AVX2; an odd last row or column is computed twice.
    """
    width = out.shape[1]
    for span in range(len(spans)):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        row, origin = n * width, first_rows[graph, 1] * width
        a_i, a_k = (width, row) if flip_a else (row, width)
        b_j, b_k = (width, row) if flip_b else (row, width)
        for base in range(origin, origin + width, WIDTH):
            for top in range(start, stop, 2):
                bottom = min(top + 1, stop - 1)
                for left in range(0, n, 2):
                    right = min(left + 1, n - 1)
                    top_left = top_right = bottom_left = bottom_right = fill(0)
                    for k in range(n):
                        a_top = load(a, base + top * a_i + k * a_k)
                        a_bottom = load(a, base + bottom * a_i + k * a_k)
                        b_left = load(b, base + left * b_j + k * b_k)
                        b_right = load(b, base + right * b_j + k * b_k)
                        top_left = top_left + a_top * b_left
                        top_right = top_right + a_top * b_right
                        bottom_left = bottom_left + a_bottom * b_left
                        bottom_right = bottom_right + a_bottom * b_right
                    store(out, base + top * row + left * width, top_left)
                    store(out, base + top * row + right * width, top_right)
                    store(out, base + bottom * row + left * width, bottom_left)
                    store(out, base + bottom * row + right * width, bottom_right)
