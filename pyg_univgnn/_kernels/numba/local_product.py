"""Launch the compiled matrix product on local pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import Floats, Integers, loops, whole_vectors
from pyg_univgnn._kernels.numba.shares import equal_cuts
from pyg_univgnn._kernels.numba.threads import run_shares

ENTRIES_PER_THREAD = 2**17


def accepts(step: LocalStep) -> bool:
    return step.is_matrix_product


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    a, b = ((as_array(operands[place]), transposed) for place, transposed in step.factors)
    out = empty(*a[0].shape)
    run_loop("product", support, out.size(1), (*a, *b), None, out.numpy())
    return out[:, : operands[0].size(1)]


def as_array(values: Tensor) -> Floats:
    return whole_vectors(values.float()).numpy()


def run_loop(name: str, support: Support, width: int, *arguments: object) -> None:
    """Run a loop of ``local_product_loop``, on as many threads as ``width`` channels are worth."""
    pairs, nodes = support.pairs.contiguous().numpy(), support.nodes.contiguous().numpy()
    work = _work(support := support.original) * width
    cuts = _cuts(support, min(torch.get_num_threads(), 1 + work // ENTRIES_PER_THREAD))
    loop = getattr(loops("local_product"), name)
    run_shares(loop, len(cuts) - 1, *arguments, (pairs, nodes, cuts))


@table
def _work(support: Support) -> int:
    """Return the number of walks of two steps in the support."""
    return int((support.lengths.numpy() ** 2).sum())


@table
def _cuts(support: Support, threads: int) -> Integers:
    return equal_cuts(support.lengths.numpy() ** 2, threads)
