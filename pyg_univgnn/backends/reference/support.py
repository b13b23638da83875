"""Find the pairs within some hops, one hop at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

CANDIDATES = 2**22
"""The pairs that are sorted at once."""

Check = Callable[[Tensor, Tensor], None]
"""Gets each node's degree, and how many pairs it has at least. It raises if they are too many."""


def run(index: Tensor, num_nodes: int, hops: int, check: Check) -> tuple[Tensor, Tensor]:
    """The two matrices of a ``Support``."""
    ids = torch.arange(num_nodes, device=index.device)
    ends = torch.cat([index, index.flip(0)], dim=1)
    near = (ends[0] * num_nodes + ends[1])[ends[0] != ends[1]].unique()
    degree, neighbours = torch.bincount(near // num_nodes, minlength=num_nodes), near % num_nodes
    rings, lengths, first_edge = [ids * (num_nodes + 1), near], degree + 1, _starts(degree)
    check(degree, lengths)
    while len(rings) <= hops and len(rings[-1]):
        first, middle, parts = rings[-1] // num_nodes, rings[-1] % num_nodes, [near[:0]]
        for place, edge in expand(first_edge[middle], degree[middle], CANDIDATES, first):
            keys = (first[place] * num_nodes + neighbours[edge]).unique()
            # A step from one ring ends in the ring before it, in itself or in the next.
            parts.append(keys[~(_holds(rings[-2], keys) | _holds(rings[-1], keys))])
            lengths += torch.bincount(parts[-1] // num_nodes, minlength=num_nodes)
            check(degree, lengths)
        rings.append(torch.cat(parts))
    keys, order = torch.cat(rings).sort()
    sizes = torch.tensor(list(map(len, rings)), device=index.device)
    first, second = keys // num_nodes, keys % num_nodes
    distance = torch.repeat_interleave(sizes, output_size=len(keys))[order]
    transposed = torch.searchsorted(keys, second * num_nodes + first)
    nodes = _starts(lengths), lengths, torch.searchsorted(keys, rings[0]), degree
    return torch.stack([first, second, transposed, distance]), torch.stack(nodes)


def expand(
    starts: Tensor, counts: Tensor, budget: int, groups: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each number of the ranges ``start`` to ``start + count``, after its range's place.

    They come about ``budget`` at a time. Ranges with equal sorted ``groups`` stay together.
    """
    before = _starts(counts)
    marks = torch.arange(0, int(counts.sum()), budget, device=counts.device)
    cuts = torch.searchsorted(before, marks, right=True) - 1
    cuts = cuts if groups is None else torch.searchsorted(groups, groups[cuts])
    for low, high in pairwise([*cuts.unique().tolist(), len(counts)]):
        place = low + torch.repeat_interleave(counts[low:high])
        steps = torch.arange(len(place), device=place.device)
        yield place, (starts[low:high] - before[low:high] + before[low])[place - low] + steps


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _holds(ring: Tensor, keys: Tensor) -> Tensor:
    return ring[torch.searchsorted(ring, keys).clamp_(max=len(ring) - 1)] == keys
