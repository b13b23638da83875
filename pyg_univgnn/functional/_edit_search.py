"""Find the relabelling of one tensor that is closest to another, by branch and bound.

A *state* is a relabelling of which the first ``depth`` nodes are settled. Many states of one depth
are bounded at once, and the most promising are followed first.
"""

from itertools import product
from math import inf, prod

import numpy as np
from numpy.typing import NDArray

Entries = NDArray[np.float64]
Nodes = NDArray[np.int64]

_ENTRIES_AT_ONCE = 2**19

_ROUNDING = 1e-13
"""A bound this close to the best distance is a tie, of which symmetric graphs have very many."""


def closest_relabelling(a: Entries, b: Entries, real: int) -> Nodes:
    """The node of ``b`` for each node of ``a``, whose nodes from ``real`` on are padding."""
    n, order = len(a), a.ndim
    if not real:
        return np.arange(n)
    # Settling heavy nodes first raises the bounds soonest, the more so if a few of them are hubs.
    weights, others = _node_weights(a), _node_weights(b)
    if real == n and _hub_share(others) > _hub_share(weights):
        return np.argsort(closest_relabelling(b, a, real))
    ranking = np.argsort(-weights, kind="stable")  # Padding stays last, and unsettled.
    a, distinct = _relabelled(a, ranking[None]), min(real + 1, n)
    at_once = max(_ENTRIES_AT_ONCE // (distinct * n**order), 1)

    best, least = np.arange(n), inf
    stack = [(0, best[None], np.zeros(1))]
    while stack:
        depth, states, bounds = stack.pop()
        if not len(states := states[bounds < least]):
            continue
        candidates = _relabelled(b, states)
        distances = np.abs(a - candidates).reshape(len(states), -1).sum(1)
        if distances.min() < least:
            best, least = states[distances.argmin()], distances.min() * (1 - _ROUNDING)
        if depth < min(real, n - 1):
            bounds = _bounds(a, candidates, depth, distinct - depth)
            states, bounds = _children(states, bounds, depth, least)
            for start in reversed(range(0, len(states), at_once)):
                part = slice(start, start + at_once)
                stack.append((depth + 1, states[part], bounds[part]))
    return best[np.argsort(ranking)]


def _node_weights(tensor: Entries) -> Entries:
    """For each node, the sum of the sizes of the entries that have it on some axis."""
    by_axis = (np.moveaxis(np.abs(tensor), axis, 0) for axis in range(tensor.ndim))
    return np.hstack([moved.reshape(len(tensor), -1) for moved in by_axis]).sum(1)


def _hub_share(weights: Entries) -> float:
    return weights.max() / weights.sum() if weights.any() else 1


def _relabelled(tensor: Entries, states: Nodes) -> Entries:
    """The tensor under each of these relabellings, ``[states, n, ..., n]``."""
    places = states
    for _ in range(tensor.ndim - 1):
        places = (places[:, :, None] * len(tensor) + states[:, None]).reshape(len(states), -1)
    return tensor.take(places).reshape(-1, *tensor.shape)


def _bounds(a: Entries, b: Entries, depth: int, rows: int) -> Entries:
    """For each state and each of its free nodes, the least distance if that node is settled next.

    Entries that must be matched among themselves are at best matched in sorted order. One bound
    sorts all those that share their settled nodes. The other is Gilmore and Lawler's: each entry is
    charged to its first free node, which leaves a matching of the free nodes. Those of ``a`` from
    the last of ``rows`` on are alike, since they are padding.
    """
    count, free, axes = len(b), b.shape[1] - depth, range(1, b.ndim)
    sides = slice(depth), slice(depth, None)
    settled = (slice(None), *[sides[0]] * len(axes))
    known = np.abs(a[settled] - b[settled]).reshape(count, -1).sum(1)
    by_sorting, charges = known.copy(), np.zeros((count, rows, free))
    for is_free in product((False, True), repeat=len(axes)):
        if free_axes := [axis for axis in axes if is_free[axis - 1]]:
            box = (slice(None), *(sides[side] for side in is_free))
            ours, theirs = (_sorted(tensor[box], free_axes) for tensor in (a, b))
            by_sorting += np.abs(ours - theirs).sum(1)
            ours, theirs = (_sorted_by_node(tensor[box], free_axes) for tensor in (a, b))
            differences = ours[:, :rows, None] - theirs[:, None]
            charges += np.einsum("sijk->sij", np.abs(differences, out=differences))
    # Any matching pays for the cheapest entry in each row, then in what is left of each column.
    known += (free - rows) * charges[:, -1].min(1)
    for axis in (2, 1):
        cheapest = charges.min(axis, keepdims=True)
        charges -= cheapest
        known += cheapest.sum((1, 2))
    return np.maximum(by_sorting[:, None], known[:, None] + charges[:, 0])


def _sorted(box: Entries, axes: list[int]) -> Entries:
    """The entries ``[len(box), entries]``, sorted along these axes together."""
    length = prod(box.shape[axis] for axis in axes)
    box = np.moveaxis(box, axes, range(-len(axes), 0))
    return np.sort(box.reshape(len(box), -1, length)).reshape(len(box), -1)


def _sorted_by_node(box: Entries, free_axes: list[int]) -> Entries:
    """The entries ``[states, first free axis, entries]``, sorted along the other free axes."""
    first, *others = free_axes
    # The other free axes come after the first, so moving it to the front leaves them in place.
    return _sorted(np.moveaxis(box, first, 1), others).reshape(len(box), box.shape[first], -1)


def _children(states: Nodes, bounds: Entries, depth: int, least: float) -> tuple[Nodes, Entries]:
    """The states with one more node settled that might beat ``least``, and their bounds, sorted."""
    parents, choices = np.nonzero(bounds < least)
    ranking = np.argsort(bounds[parents, choices], kind="stable")
    parents, choices = parents[ranking], choices[ranking]
    children = states[parents]
    children[:, depth] = states[parents, depth + choices]
    children[np.arange(len(parents)), depth + choices] = states[parents, depth]
    return children, bounds[parents, choices]
