"""Hand torch's tensors to the compiled matrix product on local pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import loops
from pyg_univgnn._kernels.numba.planes import padded
from pyg_univgnn._kernels.numba.threads import run_shares

ENTRIES_PER_THREAD = 2**17


def accepts(step: LocalStep) -> bool:
    return len(step.letters) == 3 and len(step.output) == len(step.terms) == 2


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    (i, _, k), factors = list(step.letters), {}
    for (_, letters), values in zip(step.terms, operands, strict=True):
        factors[i in letters] = in_lanes(values), letters[0] == k
    out = empty(*factors[True][0].shape)
    run_loop("product", support, out.size(1), (*factors[True], *factors[False]), None, out.numpy())
    return out[:, : operands[0].size(1)]


def in_lanes(values: Tensor) -> Any:
    """An array with a whole number of vectors in each row."""
    missing, values = padded(values.size(1)) - values.size(1), values.detach().float()
    return (pad(values, (0, missing)) if missing else values).contiguous().numpy()


def run_loop(name: str, support: Support, width: int, *arrays: Any) -> None:
    pairs, nodes = support.pairs.contiguous().numpy(), support.nodes.contiguous().numpy()
    work = _work(support := support.original)
    threads = min(torch.get_num_threads(), 1 + int(work[-1]) * width // ENTRIES_PER_THREAD)
    loop = getattr(loops("local_product"), name)
    cuts = _cuts(support, threads)
    run_shares(loop, len(cuts) - 1, *arrays, pairs, nodes, cuts)


@table
def _work(support: Support) -> Any:
    """Before each node, and in all."""
    return np.append(0, np.square(support.lengths.numpy()).cumsum())


@table
def _cuts(support: Support, threads: int) -> Any:
    """Each thread takes a range of nodes, of equal work."""
    work, shares = _work(support), np.arange(threads + 1, dtype=np.int64)
    return np.unique(work.searchsorted(shares * work[-1] // threads)).astype(np.int64)
