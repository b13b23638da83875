"""Launch the compiled sums ``a_ij b_ik c_kj`` over each node's triangles of local pairs."""

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.local_product import as_array, product, run_loop, triangle_gradients


def run(support: Support, *operands: Tensor) -> Tensor:
    a, b, c = map(as_array, operands)
    out = empty(support.num_rows(1), a.shape[1])
    # The same sum is that of a_ik b_ij c_jk, in which the loop reads no factor transposed.
    run_loop(product, support, a.shape[1], (a, False, c, False), b, out.numpy())
    return out[:, : operands[0].size(1)]


def gradient(support: Support, grad: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    inputs = tuple(map(as_array, (grad, *operands)))
    outs = [empty(*operand.shape) for operand in inputs[1:]]
    run_loop(triangle_gradients, support, outs[0].size(1), inputs, tuple(map(Tensor.numpy, outs)))
    return tuple(out[:, : grad.size(1)] for out in outs)
