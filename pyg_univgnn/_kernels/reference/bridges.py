"""Sums over the nodes k that are near both ends of listed pairs. They are found a few at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import ids_of
from pyg_univgnn._kernels.reference.local_product import decode, running, tuples_at_once
from pyg_univgnn._kernels.reference.tuning import for_cpu


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    out = b.new_zeros(len(b) if sends else index.size(1), b.size(1))
    size = tuples_at_once(b.size(1), b.device.type)
    for listed, ik, jk, inside in _bridges(support.original, index, size):
        if for_cpu(b.device.type):
            kept = inside.nonzero().squeeze(1)
            listed, ik, jk = listed[kept], ik[kept], jk[kept]
        to, read = (ik, listed) if sends else (listed, ik)
        terms = x.index_select(0, read).mul_(b.index_select(0, jk))
        if not for_cpu(b.device.type):  # As in the local product.
            terms.masked_fill_(~inside.unsqueeze(1), 0)
        out.index_add_(0, to, terms)
        del terms
    return out


def _bridges(support: Support, index: Tensor, size: int) -> Iterator[tuple[Tensor, ...]]:
    """Columns (i, j) of ``index``, the rows of (i, k) and (j, k), and whether both are there.

    The shorter row is walked.
    """
    total = int(ids_of(support.nodes)[1][ids_of(index)].min(0).sum())
    keys, lengths = support.keys(support.index), support.lengths[index]
    swapped = lengths[1] < lengths[0]
    short, long = index.flip(0).where(swapped, index)
    before, starts = running(support.lengths[short]), support.starts[short]
    for start in range(0, total, size):
        numbers = torch.arange(start, min(start + size, total), device=index.device)
        listed, steps = decode(before, numbers)
        walked, turned = starts[listed] + steps, swapped[listed]
        found, inside = support.locate(torch.stack([long[listed], support.index[1][walked]]), keys)
        yield listed, found.where(turned, walked), walked.where(turned, found), inside
