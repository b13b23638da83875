"""How paths are counted, and the constants with which ``PairBranch`` reads them.

A *path* here is a walk along the edges' direction that never turns straight back. A tree has one
between two nodes. Each further one closes a cycle, as long as it and the shortest path together.

Let A be the adjacency matrix. A walk can turn back only on an edge that runs both ways. The
diagonal matrix C marks the nodes that have such edges, and B + C counts them. K holds the one-way
edges into those nodes, and is zero in an undirected graph. With U(0) = I and U(1) = A, let

    U(a + b) = U(a) U(b) - (U(a - 1) B + U(a - 2) K) U(b - 1) - U(a - 1) K U(b - 2),

where U of a negative length is zero. The paths of l edges are then U(l) - U(l - 2) C. While a and b
are at most ``hops``, both factors of each term lie wholly on the local pairs, so it is exact.
"""

FIRST_PATH = 0.6
"""The feature of a pair's first shortest path. It is small, so that the cycles stand out."""

GAIN, DAMPING = 0.15, 0.1
"""A node's sum is scaled by ``GAIN / (1 + DAMPING * total)``, with the total of its features."""

GROWTH = 50.0
"""Each channel of that sum is also scaled by ``1 + GROWTH * gate``, with a gate that starts at 0.

A branch that is strong at once upsets a short run at a high learning rate, and one that stays weak
gains little on molecules. With the gates it starts weak, and grows where the gradient keeps asking.
"""

BOUND, LEAST_BOUND = 30.0, 1e-6
"""The correction's root mean square stays below ``BOUND`` times the squared mean square of x."""

LARGEST_SIZE = 1e6
"""A larger mean square counts as this one, so that the bound cannot overflow."""


def num_features(hops: int) -> int:
    """Return how many lengths there are: of first paths from 0, and of cycles from 3 on."""
    return (hops + 1) + (3 * hops - 2)
