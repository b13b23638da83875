"""How paths are counted, and the constants with which ``PairBranch`` reads them.

A *path* here is a walk along the edges' direction that never turns straight back. A tree has one
between two nodes, and each further one closes a cycle.

With A the adjacency matrix and B the diagonal of the degrees less one, let U(0) = I, U(1) = A and
U(a + b) = U(a) U(b) - U(a - 1) B U(b - 1). The paths of l edges are then U(l) - U(l - 2). While a
and b are at most ``hops``, both factors lie wholly on the local pairs, so the product is exact.
"""

FIRST_PATH = 0.6
"""The feature of a pair's first shortest path. It is small, so that the cycles stand out."""

GAIN, DAMPING = 2.25, 0.1
"""A node's sum is scaled by ``GAIN / (1 + DAMPING * total)``, where the total is of its features."""

BOUND, LEAST_BOUND = 30.0, 1e-6
"""The correction's root mean square stays below ``BOUND`` times the squared mean square of ``x``."""

LARGEST_SIZE = 1e6
"""A larger mean square counts as this one, so that the bound cannot overflow."""


def num_features(hops: int) -> int:
    """Return the count of first paths, of 0 to ``hops`` edges, and further ones, of 2 to twice that."""
    return 3 * hops
