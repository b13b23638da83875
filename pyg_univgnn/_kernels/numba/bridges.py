"""Launch the compiled sums over the nodes that are near both ends of listed pairs."""

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.local_product import as_array, bridges, run_loop


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    factors, (firsts, order) = (as_array(x), as_array(b)), index[0].sort(stable=True)
    out = empty(len(b) if sends else index.size(1), factors[1].shape[1]).zero_()
    listed = tuple(ids.contiguous().numpy() for ids in (firsts, order, index[1]))
    run_loop(bridges, support, out.size(1), sends, (*factors, out.numpy()), listed)
    return out[:, : b.size(1)]
