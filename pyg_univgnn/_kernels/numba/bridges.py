"""Hand torch's tensors to the compiled sums over the nodes near both ends of listed pairs."""

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.local_product import in_lanes, run_loop


def accepts() -> bool:
    return True


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    given, (firsts, order) = (in_lanes(x), in_lanes(b)), index[0].sort(stable=True)
    out = empty(len(b) if sends else index.size(1), given[1].shape[1]).zero_()
    lists = (each.contiguous().numpy() for each in (firsts, order, index[1]))
    run_loop("bridges", support, out.size(1), sends, *given, out.numpy(), *lists)
    return out[:, : b.size(1)]
