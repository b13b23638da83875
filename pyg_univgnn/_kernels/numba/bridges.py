"""Hand torch's tensors to the compiled sums over the nodes near both ends of listed pairs."""

from torch import Tensor

from pyg_univgnn._algebra.pricing import INDEX_BYTES, Pricer
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.local_product import in_lanes, run_loop
from pyg_univgnn._kernels.numba.planes import padded


def accepts() -> bool:
    return True


def run(support: Support, index: Tensor, x: Tensor, b: Tensor, sends: bool) -> Tensor:
    given, (firsts, order) = (in_lanes(x), in_lanes(b)), index[0].sort(stable=True)
    out = empty(len(b) if sends else index.size(1), given[1].shape[1]).zero_()
    lists = (each.contiguous().numpy() for each in (firsts, order, index[1]))
    run_loop("bridges", support, out.size(1), sends, *given, out.numpy(), *lists)
    return out[:, : b.size(1)]


def price(pricer: Pricer, listed: int, steps: int, channels: int) -> tuple[int, int]:
    """The bytes of the copies and of the tables, and the work."""
    width, census = padded(channels), pricer.census
    copies = pricer.bytes((2 * census.rows(2) + listed) * width) * (width > channels)
    return copies + INDEX_BYTES * (3 * listed + 4 * census.rows(1)), steps * width
