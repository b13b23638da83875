"""Sums over the nodes k that are near both ends of listed pairs. They are found a few at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_univgnn.algebra.pricing import INDEX_BYTES, Pricer
from pyg_univgnn.backends.reference.local_product import SLOWNESS, tuples_at_once
from pyg_univgnn.backends.reference.support import expand
from pyg_univgnn.data.support import Support


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    out = b.new_zeros(len(b) if sends else index.size(1), b.size(1))
    for listed, ik, jk in _bridges(support, index, tuples_at_once(b.size(1))):
        to, read = (ik, listed) if sends else (listed, ik)
        out.index_add_(0, to, x.index_select(0, read) * b.index_select(0, jk))
    return out


def price(pricer: Pricer, listed: int, steps: int, channels: int) -> tuple[int, int]:
    """The bytes of scratch memory, and the work. ``steps`` is the length of all the rows walked."""
    candidates = min(steps, tuples_at_once(channels) + pricer.census.largest)
    ids = 12 * candidates + 8 * listed + pricer.census.rows(2)
    scratch = INDEX_BYTES * ids + pricer.bytes(3 * candidates * channels)
    return scratch, steps * (channels + SLOWNESS)


def _bridges(support: Support, index: Tensor, budget: int) -> Iterator[tuple[Tensor, ...]]:
    """Columns (i, j) of ``index``, and the rows of (i, k) and (j, k). The shorter row is walked."""
    keys, lengths = support.keys(support.index), support.lengths[index]
    swapped = lengths[1] < lengths[0]
    short, long = index.flip(0).where(swapped, index)
    for listed, walked in expand(support.starts[short], support.lengths[short], budget):
        found, inside = support.locate(torch.stack([long[listed], support.index[1][walked]]), keys)
        listed, walked, found = listed[inside], walked[inside], found[inside]
        yield listed, found.where(swapped[listed], walked), walked.where(swapped[listed], found)
