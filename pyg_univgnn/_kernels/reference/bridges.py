"""Sums over the *bridges* of listed pairs (i, j): the nodes k that are near both ends."""

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import ids_of
from pyg_univgnn._kernels.reference.local_product import list_bridges, tuples_at_once
from pyg_univgnn._kernels.reference.tuning import for_cpu


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    """Return ``out_m = sum_k x_ik b_jk`` for each column m = (i, j) of ``index``.

    If it ``sends``, return ``out_ik = sum_m x_m b_jk`` on the local pairs instead.
    """
    support, device = support.original, b.device.type
    out = b.new_zeros(len(b) if sends else index.size(1), b.size(1))
    total, is_cpu = int(ids_of(support.nodes)[1][ids_of(index)].min(0).sum()), for_cpu(device)
    for tuples in list_bridges(support, index, total, is_cpu, tuples_at_once(b.size(1), device)):
        m, ik, jk = tuples[:3]
        terms = x.index_select(0, m if sends else ik).mul_(b.index_select(0, jk))
        if not is_cpu:  # Dropping the failed candidates would make the host wait.
            terms.masked_fill_(tuples[-1].unsqueeze(1) == 0, 0)
        out.index_add_(0, ik if sends else m, terms)
        del terms
    return out
