"""Find the pairs within some hops, one hop at a time. It runs on the host, for every device.

A pair (i, j) is the number ``i * num_nodes + j``. *Ring* d holds, sorted, the pairs d hops apart.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from torch import Tensor

from pyg_univgnn._batch.transfer import Ids

CANDIDATES = 2**22
"""About so many pairs are sorted at once."""

Check = Callable[[Ids, Ids], None]
"""Takes each node's degree and the pairs that it has at least, and raises if they are too many."""


def run(
    index: Tensor, num_nodes: int, hops: int, max_degree: int, check: Check
) -> tuple[Tensor, Tensor]:
    """Return the two matrices of a ``Support``, for edges ``index [2, E]`` on the host."""
    nodes, ends = index.new_zeros(4, num_nodes), np.hstack([index.numpy(), index.numpy()[::-1]])
    starts, lengths, diagonal, degree = nodes.numpy()
    near = _distinct((ends[0] * num_nodes + ends[1])[ends[0] != ends[1]])
    degree += np.bincount(near // num_nodes, minlength=num_nodes)
    lengths += degree + 1
    loops = np.arange(num_nodes, dtype=np.int64) * (num_nodes + 1)
    # The search runs on the graph without its hubs, whose edges join the first ring afterwards.
    is_hub = degree > max_degree
    inner = near[~(is_hub[near // num_nodes] | is_hub[near % num_nodes])]
    rings, neighbours = [loops, inner], inner % num_nodes
    fanout = np.bincount(inner // num_nodes, minlength=num_nodes)
    check(degree, lengths)
    while len(rings) <= hops and len(rings[-1]):
        # Each pair of the last ring is extended by each edge of its second node.
        (first, middle), parts = np.divmod(rings[-1], num_nodes), [near[:0]]
        for place, edge in _expand(_starts(fanout)[middle], fanout[middle], first):
            keys = _distinct(first[place] * num_nodes + neighbours[edge])
            # A step from one ring ends in the ring before it, in itself or in the next.
            parts.append(keys[~(_holds(rings[-2], keys) | _holds(rings[-1], keys))])
            lengths += np.bincount(parts[-1] // num_nodes, minlength=num_nodes)
            check(degree, lengths)
        rings.append(np.concatenate(parts))
    rings[1] = near
    keys = np.concatenate(rings)
    order = keys.argsort(kind="stable")
    keys, pairs = keys[order], index.new_empty(4, len(keys))
    first, second, transposed, distance = pairs.numpy()
    first[:], second[:] = np.divmod(keys, num_nodes)
    transposed[:] = keys.searchsorted(second * num_nodes + first)
    distance[:] = np.arange(len(rings)).repeat(list(map(len, rings)))[order]
    starts[:], diagonal[:] = _starts(lengths), keys.searchsorted(rings[0])
    return pairs, nodes


def _expand(starts: Ids, counts: Ids, groups: Ids) -> Iterator[tuple[Ids, Ids]]:
    """Yield the numbers in the ranges ``start`` to ``start + count``, as their ranges and them.

    They come about ``CANDIDATES`` at a time. Ranges with equal sorted ``groups`` stay together.
    """
    before = _starts(counts)
    cuts = before.searchsorted(np.arange(0, counts.sum(), CANDIDATES), "right") - 1
    for low, high in pairwise([*_distinct(groups.searchsorted(groups[cuts])), len(counts)]):
        place = np.arange(low, high).repeat(counts[low:high])
        yield place, starts[place] - before[place] + before[low] + np.arange(len(place))


def _distinct(keys: Ids) -> Ids:
    """Return ``np.unique(keys)``. That hashes them first, which takes several times as long."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]


def _starts(counts: Ids) -> Ids:
    return counts.cumsum() - counts


def _holds(ring: Ids, keys: Ids) -> Ids:
    return ring.take(ring.searchsorted(keys), mode="clip") == keys
