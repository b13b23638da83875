"""Build the table of ``_ops/paths.py`` in one call, where torch's operations would take dozens."""

from math import asinh

import numpy as np
from numba import njit
from torch import Tensor

from pyg_univgnn._algebra.paths import DAMPING, FIRST_PATH, GAIN, num_features
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.local_terms import matrices_of, note_row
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


def _cached(loop: object) -> object:
    return cached(loop, "pyg_univgnn._algebra.paths")


@cached
@njit(nogil=True)
def count(pairs: Integers, nodes: Integers, hops: int, walks: Floats) -> None:
    """Given the edges in row 1 of ``walks``, write the paths of each greater length into its row."""
    degree, noted = np.zeros(nodes.shape[1], np.float32), np.full(nodes.shape[1], -1)
    for ij in range(pairs.shape[1]):
        degree[pairs[0, ij]] += walks[1, ij] * walks[1, pairs[2, ij]]
    onward = np.maximum(degree - np.float32(1), np.float32(0))
    walks[0][nodes[2]] = 1
    for length in range(2, 2 * hops + 1):
        a, b, out = min(length - 1, hops), max(length - hops, 1), walks[length]
        last, before = walks[b], walks[b - 1]
        for i in range(nodes.shape[1]):
            note_row(pairs, nodes, noted, i)
            first, size = nodes[0, i], np.uint64(nodes[1, i])
            for ik in range(first, first + nodes[1, i]):
                k = pairs[1, ik]
                left, turned = walks[a, ik], walks[a - 1, ik] * onward[k]
                if left == 0 and turned == 0:  # So the row of a hub is never walked.
                    continue
                for kj in range(np.uint64(nodes[0, k]), np.uint64(nodes[0, k] + nodes[1, k])):
                    ij = noted[np.uint64(pairs[1, kj])]
                    if np.uint64(ij - first) < size:  # Otherwise another row has noted j.
                        out[np.uint64(ij)] += left * last[kj] - turned * before[kj]
    can_turn = degree - onward
    for length in range(2 * hops, 1, -1):
        for ij in range(pairs.shape[1]):
            walks[length, ij] -= can_turn[pairs[0, ij]] * walks[length - 2, ij]


@_cached
@njit(nogil=True)
def tabulate(pairs: Integers, hops: int, paths: Floats, features: Floats, scales: Floats) -> None:
    """Write the features, and the scales, which start as zeros."""
    features[:] = 0
    for ij in range(pairs.shape[1]):
        distance = pairs[3, ij]
        first = np.minimum(np.maximum(paths[distance, ij], np.float32(-1)), np.float32(1))
        features[ij, distance], total = FIRST_PATH * first, FIRST_PATH * abs(first)
        for length in range(2, 2 * hops + 1):
            further = paths[length, ij] - (first if length == distance else np.float32(0))
            if further != 0:
                features[ij, hops - 1 + length] = value = asinh(further)
                total += abs(value)
        scales[pairs[0, ij], 0] += total
    scales[:] = GAIN / (1 + DAMPING * scales)
