"""How paths are counted, and the constants with which ``PairBranch`` reads them.

A *path* here is a walk along the edges' direction that never turns straight back. A tree has one
between two nodes, and each further one closes a cycle.

Let A be the adjacency matrix. A walk can turn back only on an edge that runs both ways. The
diagonal matrix C marks the nodes that have such edges, and B + C counts them. K holds the one-way
edges into those nodes, and is zero in an undirected graph. With U(0) = I and U(1) = A, let

    U(a + b) = U(a) U(b) - (U(a - 1) B + U(a - 2) K) U(b - 1) - U(a - 1) K U(b - 2),

where U of a negative length is zero. The paths of l edges are then U(l) - U(l - 2) C. While a and b
are at most ``hops``, both factors of each term lie wholly on the local pairs, so it is exact.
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
