"""Build the table of ``_ops/paths.py`` in one call, where torch's operations would take dozens."""

from math import asinh
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from pyg_univgnn._algebra.paths import DAMPING, FIRST_PATH, GAIN, num_features
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.local_terms import matrices_of
from pyg_univgnn._kernels.numba.loops import Floats, Integers


def run(
    support: Support, edges: Tensor, light: Tensor, two_edges: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the features and the scales. ``light`` is ``edges`` without those of the hubs."""
    (pairs, nodes), hops = matrices_of(support), support.hops
    paths = np.zeros((2 * hops + 1, support.num_rows(2)), np.float32)
    if hops > 1:
        paths[1] = light.numpy()[:, 0]
        count(pairs, nodes, hops, paths)
    paths[0], paths[1] = 1, edges.numpy()[:, 0]
    if two_edges is not None:
        paths[2] = two_edges.numpy()[:, 0]
    features, scales = empty(support.num_rows(2), num_features(hops)), empty(support.num_rows(1), 1)
    tabulate(pairs, hops, paths, features.numpy(), scales.zero_().numpy())
    return features, scales


def with_constants(loop: Any) -> Any:
    """Return a compiled loop that reads ``_algebra/paths.py``, and may sum in any order."""
    compiled = njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")(loop)
    return cached(compiled, "pyg_univgnn._algebra.paths")


@njit(inline="always")
def _add_product(
    pairs: Integers, nodes: Integers, left: Any, right: Any, row: Floats, out: Floats
) -> None:
    """Add ``left[0] @ right[0] + left[1] @ right[1]`` to ``out``. ``row`` is scratch."""
    second, (left_0, left_1), (right_0, right_1) = pairs[1].view(np.uint64), left, right
    for i in range(nodes.shape[1]):
        # Row i is summed by node. The terms of nodes outside it are never read.
        start, stop = np.uint64(nodes[0, i]), np.uint64(nodes[0, i] + nodes[1, i])
        for ij in range(start, stop):
            row[second[ij]] = 0
        for ik in range(start, stop):
            k, factor_0, factor_1 = second[ik], left_0[ik], left_1[ik]
            if factor_0 != 0 or factor_1 != 0:  # So the row of a hub is never walked.
                for kj in range(np.uint64(nodes[0, k]), np.uint64(nodes[0, k] + nodes[1, k])):
                    row[second[kj]] += factor_0 * right_0[kj] + factor_1 * right_1[kj]
        for ij in range(start, stop):
            out[ij] += row[second[ij]]


@cached
@njit(nogil=True)
def count(pairs: Integers, nodes: Integers, hops: int, walks: Floats) -> None:
    """Given zeros with the edges in row 1, write the paths of each greater length into its row."""
    degree, row = np.zeros((2, nodes.shape[1]), np.float32)
    first, second, transposed = pairs[:3].view(np.uint64)  # Numba tests these for no sign.
    edges = walks[1]
    for ij in range(pairs.shape[1]):
        degree[first[ij]] += edges[ij] * edges[transposed[ij]]
    onward = np.maximum(degree - np.float32(1), np.float32(0))
    can_turn = degree - onward
    # Row l of these is U(l - 1) K.
    entered, scratch = np.zeros((hops + 1, len(edges)), np.float32), np.empty_like(edges)
    for ij in range(pairs.shape[1]):
        entered[1, ij] = can_turn[first[ij]] * edges[ij] ** 2 * (edges[ij] - edges[transposed[ij]])
    zeros, has_one_way = entered[0], entered[1].any()

    walks[0][nodes[2]] = 1
    for length in range(2, 2 * hops + 1):
        a, b, out = min(length - 1, hops), max(length - hops, 1), walks[length]
        for ij in range(pairs.shape[1]):
            scratch[ij] = -walks[a - 1, ij] * onward[second[ij]] - entered[a - 1, ij]
        _add_product(pairs, nodes, (walks[a], scratch), (walks[b], walks[b - 1]), row, out)
        if has_one_way and length <= hops:
            _add_product(pairs, nodes, (walks[a], zeros), (entered[1], zeros), row, entered[length])
        if has_one_way and b > 1:
            _add_product(pairs, nodes, (-entered[a], zeros), (walks[b - 2], zeros), row, out)
    for length in range(2 * hops, 1, -1):
        for ij in range(pairs.shape[1]):
            walks[length, ij] -= walks[length - 2, ij] * can_turn[second[ij]]


@with_constants
def tabulate(pairs: Integers, hops: int, paths: Floats, features: Floats, scales: Floats) -> None:
    """Write the features, and the scales, which start as zeros."""
    totals = scales.reshape(-1)
    features.reshape(-1)[:] = 0
    for ij in range(pairs.shape[1]):
        distance = np.uint64(pairs[3, ij])
        first = np.minimum(np.maximum(paths[distance, ij], np.float32(-1)), np.float32(1))
        paths[distance, ij] -= first
        features[ij, distance] = np.float32(FIRST_PATH) * first
        totals[np.uint64(pairs[0, ij])] += np.float32(FIRST_PATH) * abs(first)
    for length in range(2, 2 * hops + 1):
        further = paths[length]
        for ij in range(pairs.shape[1]):
            cycle = length + pairs[3, ij]
            if further[ij] != 0 and cycle > 2:
                features[ij, np.uint64(hops - 2 + cycle)] = value = asinh(further[ij])
                totals[np.uint64(pairs[0, ij])] += abs(value)
    for i in range(len(totals)):
        totals[i] = GAIN / (1 + DAMPING * totals[i])
