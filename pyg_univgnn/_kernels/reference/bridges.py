"""Sums over the *bridges* of listed pairs (i, j): the nodes k that are near both ends."""

import torch
from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import ids_of
from pyg_univgnn._kernels.reference.local_product import decode, running, tuples_at_once
from pyg_univgnn._kernels.reference.tuning import for_cpu


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    """Return ``out_m = sum_k x_ik b_jk`` for each column m = (i, j) of ``index``.

    If it ``sends``, return ``out_ik = sum_m x_m b_jk`` on the local pairs instead.
    """
    support, device = support.original, b.device.type
    out = b.new_zeros(len(b) if sends else index.size(1), b.size(1))
    # The candidates for k are the nodes in the shorter of rows i and j. They are numbered through.
    total = int(ids_of(support.nodes)[1][ids_of(index)].min(0).sum())
    keys, lengths = support.keys(support.index), support.lengths[index]
    j_is_shorter = lengths[1] < lengths[0]
    short, long = index.flip(0).where(j_is_shorter, index)
    before, starts = running(support.lengths[short]), support.starts[short]
    for start in range(0, total, size := tuples_at_once(b.size(1), device)):
        m, steps = decode(before, torch.arange(start, min(start + size, total), device=b.device))
        walked, walks_j = starts[m] + steps, j_is_shorter[m]
        found, inside = support.locate(torch.stack([long[m], support.index[1][walked]]), keys)
        ik, jk = found.where(walks_j, walked), walked.where(walks_j, found)
        if for_cpu(device):
            kept = inside.nonzero().squeeze(1)
            m, ik, jk = m[kept], ik[kept], jk[kept]
        terms = x.index_select(0, m if sends else ik).mul_(b.index_select(0, jk))
        if not for_cpu(device):  # Dropping the failed candidates would make the host wait.
            terms.masked_fill_(~inside.unsqueeze(1), 0)
        out.index_add_(0, ik if sends else m, terms)
        del terms
    return out
