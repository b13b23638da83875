"""A product on local pairs, as a sum over tuples of nodes that are listed a few at a time.

A tuple has a node for each letter of the step. Its *arcs* are the pairs that the terms and the
output name, and it counts only if they all lie in the support. The *candidates* are the tuples for
which a spanning tree of the arcs does. They are numbered, so that any range of them can be listed,
and the host has a bound on their number. A CPU drops the candidates that fail. A device multiplies
them all and masks the failures, since dropping those would make the host wait.

The candidates of a matrix product are fewer: each pair, with each node of its shorter row.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.reference.tuning import for_cpu

ENTRIES, DEVICE_ENTRIES = 2**20, 2**25
"""The tuples times the channels that are multiplied at one time."""

KEPT = 2**20
"""Up to so many candidates are listed once for a batch, and not for each product."""

SLOWNESS = 16
"""Finding a tuple's rows takes as long as this many entries of work."""

Arcs = tuple[tuple[int, int], ...]
"""Each arc as two places in the tuple. The places and the arcs both ascend."""

TRIANGLE = (0, 1), (0, 2), (1, 2)
"""The arcs of every step that has three letters."""


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    support, arcs, width = support.original, _arcs(step), operands[0].size(1)
    out = operands[0].new_zeros(support.num_rows(len(step.output)), width)

    def rows(tuples: Tensor, letters: str) -> Tensor:
        """Return each tuple's row in a tensor with these letters."""
        places = tuple(map(step.letters.index, letters))
        arc = next(arc for arc in arcs if set(places) <= set(arc))
        pairs = tuples[arcs.index(arc)]
        if len(places) == 1:
            return support.index[arc.index(places[0])].index_select(0, pairs)
        return pairs if places == arc else support.transposed.index_select(0, pairs)

    size, is_cpu = tuples_at_once(width, out.device.type), for_cpu(out.device.type)
    chunks: Iterator[Tensor]
    if support.reach.rows(len(step.letters)) <= KEPT:
        chunks = (cut for part in _kept(support, arcs, is_cpu) for cut in part.split(size, 1))
    else:
        chunks = _list(support, arcs, is_cpu, size)
    for tuples in chunks:
        terms = zip(operands, step.terms, strict=True)
        factors = (values.index_select(0, rows(tuples, term.letters)) for values, term in terms)
        product = reduce(Tensor.mul_, factors)
        if not is_cpu:  # A factor of zero would keep a NaN that a failure read in another graph.
            product.masked_fill_(tuples[-1].unsqueeze(1) == 0, 0)
        out.index_add_(0, rows(tuples, step.output), product)
        del product
    return out


def tuples_at_once(channels: int, device: str) -> int:
    return max((ENTRIES if for_cpu(device) else DEVICE_ENTRIES) // (channels + SLOWNESS), 1)


def _arcs(step: LocalStep) -> Arcs:
    named = [step.output, *(term.letters for term in step.terms)]
    places = (map(step.letters.index, letters) for letters in named if len(letters) == 2)
    return tuple(sorted({(min(a, b), max(a, b)) for a, b in places}))


@table
def _kept(support: Support, arcs: Arcs, is_cpu: bool) -> list[Tensor]:
    return list(_list(support, arcs, is_cpu, tuples_at_once(0, support.pairs.device.type)))


def _list(support: Support, arcs: Arcs, is_cpu: bool, size: int) -> Iterator[Tensor]:
    """Yield ``size`` candidates at a time, as the rows of their arcs: ``[arcs, tuples]``.

    For a device, the failures are among them, and a last line is 0 for those.
    """
    if arcs == TRIANGLE:
        yield from list_bridges(support, support.index, support.reach.rows(3), is_cpu, size)
        return
    if not support.num_rows(1):
        return
    tree, keys = _Tree(support, arcs, 0, {0}), support.keys(support.index)
    before = running(tree.ways)
    total = int(before[-1]) if is_cpu else support.reach.rows(1 + max(b for _, b in arcs))
    for start in range(0, total, size):
        numbers = torch.arange(start, min(start + size, total), device=keys.device)
        # Numbers past the last candidate wrap around, so that they are not all added to one row.
        holds, (first, rest) = numbers < before[-1], decode(before, numbers % before[-1])
        nodes, rows = {0: first}, dict[tuple[int, int], Tensor]()
        tree.place(rest, nodes, rows)
        for a, b in arcs:
            if (a, b) not in rows:
                rows[a, b], inside = support.locate(torch.stack([nodes[a], nodes[b]]), keys)
                holds &= inside
        yield _sifted([rows[arc] for arc in arcs], holds, is_cpu)


def list_bridges(
    support: Support, index: Tensor, total: int, is_cpu: bool, size: int
) -> Iterator[Tensor]:
    """Yield as :func:`_list` does the columns m = (i, j) of ``index``, and the rows ik and jk.

    The candidates for k are the nodes in the shorter of rows i and j, and ``total`` counts them.
    """
    keys, lengths = support.keys(support.index), support.lengths[index]
    j_is_shorter = lengths[1] < lengths[0]
    short, long = index.flip(0).where(j_is_shorter, index)
    before, starts = running(support.lengths[short]), support.starts[short]
    for start in range(0, total, size):
        m, steps = decode(before, torch.arange(start, min(start + size, total), device=keys.device))
        walked, walks_j = starts[m] + steps, j_is_shorter[m]
        found, holds = support.locate(torch.stack([long[m], support.index[1][walked]]), keys)
        yield _sifted(
            [m, found.where(walks_j, walked), walked.where(walks_j, found)], holds, is_cpu
        )


def _sifted(rows: list[Tensor], holds: Tensor, is_cpu: bool) -> Tensor:
    if is_cpu:
        return torch.stack(rows).index_select(1, holds.nonzero().squeeze(1))
    return torch.stack([*rows, holds])


class _Tree:
    """The part of the spanning tree below the place ``root``.

    ``ways`` counts, for each node at the root, the ways to give nodes to the places below. The tree
    is built depth first, since a graph has fewer paths than stars.
    """

    def __init__(self, support: Support, arcs: Arcs, root: int, seen: set[int]) -> None:
        self.support, self.root, self.ways = support, root, torch.ones_like(support.lengths)
        self.branches: list[tuple[_Tree, Tensor, Tensor, Tensor]] = []
        for other in (a + b - root for a, b in arcs if root in (a, b)):
            if other not in seen:
                seen.add(other)
                child = _Tree(support, arcs, other, seen)
                # The ways through each pair are numbered on, so that a node's are a range.
                before = running(child.ways.index_select(0, support.index[1]))
                first = before.index_select(0, support.starts)
                ways = before.index_select(0, support.starts + support.lengths) - first
                self.branches.append((child, before, first, ways))
                self.ways = self.ways * ways

    def place(
        self, numbers: Tensor, nodes: dict[int, Tensor], rows: dict[tuple[int, int], Tensor]
    ) -> None:
        """Fill in the nodes and arcs below the root, given which of its node's ways to take."""
        for child, before, first, ways in self.branches:
            # A way's number has a digit for each branch.
            digit, node, arc = numbers, nodes[self.root], (self.root, child.root)
            if child is not self.branches[-1][0]:
                radix = ways.index_select(0, node)
                digit, numbers = numbers % radix, numbers // radix
            pairs = first.index_select(0, node) + digit
            pairs, below = decode(before, pairs) if child.branches else (pairs, digit)
            nodes[child.root] = self.support.index[1].index_select(0, pairs)
            forwards = self.root < child.root
            rows[min(arc), max(arc)] = pairs if forwards else self.support.transposed[pairs]
            child.place(below, nodes, rows)


def running(counts: Tensor) -> Tensor:
    """Return the sum before each count, and then the total."""
    return pad(counts.cumsum(0), (1, 0))


def decode(before: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Return which range between ``running`` sums holds each number, and its place there."""
    ranges = torch.searchsorted(before[1:], numbers, right=True)
    return ranges, numbers - before.index_select(0, ranges)
