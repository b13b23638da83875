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


@cached
@njit(nogil=True)
def count(pairs: Integers, nodes: Integers, hops: int, walks: Floats) -> None:
    """Given the edges in row 1 of ``walks``, write the paths of each greater length into its row."""
    degree, row = np.zeros((2, nodes.shape[1]), np.float32)
    first, second, transposed = pairs[:3].view(np.uint64)  # Numba tests these for no sign.
    for ij in range(pairs.shape[1]):
        degree[first[ij]] += walks[1, ij] * walks[1, transposed[ij]]
    onward = np.maximum(degree - np.float32(1), np.float32(0))
    walks[0][nodes[2]] = 1
    for length in range(2, 2 * hops + 1):
        a, b, out = min(length - 1, hops), max(length - hops, 1), walks[length]
        left, shorter_left, right, shorter_right = walks[a], walks[a - 1], walks[b], walks[b - 1]
        for i in range(nodes.shape[1]):
            # Row i is summed by node. The terms of nodes outside it are never read.
            start, stop = np.uint64(nodes[0, i]), np.uint64(nodes[0, i] + nodes[1, i])
            for ij in range(start, stop):
                row[second[ij]] = 0
            for ik in range(start, stop):
                k = second[ik]
                straight, turned = left[ik], shorter_left[ik] * onward[k]
                if straight != 0 or turned != 0:  # So the row of a hub is never walked.
                    for kj in range(np.uint64(nodes[0, k]), np.uint64(nodes[0, k] + nodes[1, k])):
                        row[second[kj]] += straight * right[kj] - turned * shorter_right[kj]
            for ij in range(start, stop):
                out[ij] = row[second[ij]]
    can_turn = degree - onward
    for length in range(2 * hops, 1, -1):
        for ij in range(pairs.shape[1]):
            walks[length, ij] -= can_turn[first[ij]] * walks[length - 2, ij]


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
        further, column = paths[length], np.uint64(hops - 1 + length)
        for ij in range(pairs.shape[1]):
            if further[ij] != 0:
                features[ij, column] = value = asinh(further[ij])
                totals[np.uint64(pairs[0, ij])] += abs(value)
    for i in range(len(totals)):
        totals[i] = GAIN / (1 + DAMPING * totals[i])
