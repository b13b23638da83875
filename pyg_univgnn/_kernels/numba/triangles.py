"""Hand torch's tensors to the compiled sums over the triangles of local pairs."""

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.local_product import in_lanes, run_loop


def accepts() -> bool:
    return True


def run(support: Support, *operands: Tensor) -> Tensor:
    a, b, c = map(in_lanes, operands)
    out = empty(support.num_rows(1), a.shape[1])
    run_loop("product", support, a.shape[1], (a, False, c, False), b, out.numpy())
    return out[:, : operands[0].size(1)]


def gradient(support: Support, grad: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    given = list(map(in_lanes, (grad, *operands)))
    outs = [empty(*each.shape) for each in given[1:]]
    run_loop("triangle_gradients", support, outs[0].size(1), *given, *map(Tensor.numpy, outs))
    return tuple(each[:, : grad.size(1)] for each in outs)
