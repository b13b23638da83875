"""Hand torch's tensors to the compiled loop, and share its work among threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.algebra.pooling import Route
from pyg_univgnn.kernels.activation import Activation, compiled_name
from pyg_univgnn.kernels.compiled.planes import BLOCK, ENTRY, JK, WIDTH, Forms, plane_columns
from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.tables import table

ENTRIES_PER_THREAD = 2**21
"""About a millisecond of work. Less is not worth starting a thread for."""


def is_compiled(plan: HiddenPlan, act: Activation, pieces: Tensor) -> bool:
    return (
        plan.order == 3
        and pieces.is_cpu
        and pieces.dtype == torch.float32
        and compiled_name(act) is not None
        and not import_module("numba").config.DISABLE_JIT
    )


class CompiledSums:
    """From the pieces to the summed forms of ``plan.out_rank``."""

    needs_outputs = False

    def __init__(self, plan: HiddenPlan, layout: Layout, act: Activation, channels: int) -> None:
        self.layout, self.channels, self.relu = layout, channels, compiled_name(act) == "relu"
        self.source, self.target = (plan.broadcast, plan.in_rank), (plan.pool, plan.out_rank)

    def forward(self, pieces: Tensor) -> list[Tensor]:
        return [self._run(self._forms(pieces, *self.source), None, *self.target)]

    def backward(
        self, pieces: Tensor, outputs: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> Tensor:
        upstream = self._forms(grads[0], *self.target)
        return self._run(self._forms(pieces, *self.source), upstream, *self.source)

    def _forms(self, matrix: Tensor, route: Route, rank: int) -> Forms:
        values = matrix.detach().unflatten(1, (-1, self.channels))
        if missing := -self.channels % WIDTH:
            values = pad(values, (0, missing))
        first_rows = _first_rows(self.layout, rank)
        return Forms(values.contiguous().numpy(), plane_columns(route, rank), first_rows)

    def _run(self, pieces: Forms, grads: Forms | None, route: Route, rank: int) -> Tensor:
        width = pieces.values.shape[2]
        total = _zeros(self.layout.num_rows(rank), len(route.forms(rank)), width)
        out = Forms(total.numpy(), plane_columns(route, rank), _first_rows(self.layout, rank))
        enough = max(self.layout.num_rows(3) * width // ENTRIES_PER_THREAD, 1)
        shares = [
            _Share(spans, out, rank)
            for spans in _divide(self.layout, min(torch.get_num_threads(), enough))
        ]
        loop = partial(
            import_module("pyg_univgnn.kernels.compiled.cube").run,
            self.relu,
            grads is not None,
            pieces,
            grads or pieces,
        )
        # Threads that end with the call leave nothing for a forked DataLoader worker to miss.
        with ThreadPoolExecutor(max(len(shares), 1)) as pool:
            others = [pool.submit(share.run, loop) for share in shares[1:]]
            for share in shares[:1]:
                share.run(loop)
        for share, other in zip(shares[1:], others, strict=True):
            other.result()
            share.add_spill(total)
        return total[..., : self.channels].flatten(1).detach()


class _Share:
    """One thread's run of nodes i.

    If it starts in the middle of a graph, another thread adds to the same sums over i. Those go to
    a *spill* instead: all the forms at rank 1, and the JK plane alone at rank 2.
    """

    def __init__(self, spans: NDArray[np.int64], out: Forms, rank: int) -> None:
        self.spans, self.out, self.rank = spans, out, rank
        # Graphs ascend in size. Memory is made here, or torch would start threads for each thread.
        self.scratch = _zeros(3, BLOCK + 2, JK * int(spans[-1, 1]) * WIDTH).numpy()
        self.spill = None
        _, n, first, _ = spans[0].tolist()
        if first:
            _, count, width = out.values.shape
            self.spill = Forms(
                _zeros(n**rank, count if rank == 1 else 1, width).numpy(),
                out.columns if rank == 1 else np.minimum(out.columns, 0),
                np.zeros_like(out.first_rows),
            )

    def run(self, loop: Callable[..., None]) -> None:
        spans, out, spill = self.spans, self.out, self.spill
        if spill is not None:
            loop(spill if self.rank == 1 else out, spill, spans[:1], self.scratch)
            spans = spans[1:]
        loop(out, out, spans, self.scratch)

    def add_spill(self, total: Tensor) -> None:
        if self.spill is not None:
            rows, count, _ = self.spill.values.shape
            row = self.out.first_rows[self.spans[0, 0]]
            column = 0 if self.rank == 1 else self.out.columns[JK, ENTRY]
            total[row : row + rows, column : column + count] += torch.from_numpy(self.spill.values)


def _zeros(*shape: int) -> Tensor:
    """Unlike NumPy's, torch's memory starts on a cache line."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


@table
def _first_rows(layout: Layout, rank: int) -> NDArray[np.int64]:
    rows = layout.sizes.numpy() ** rank
    return rows.cumsum() - rows


@table
def _divide(layout: Layout, threads: int) -> list[NDArray[np.int64]]:
    """Cut the nodes into runs of equal work, as rows of ``(graph, n, first i, last i + 1)``."""
    sizes = layout.sizes.numpy()
    starts, graph_of = _first_rows(layout, 1), np.repeat(np.arange(len(sizes)), sizes)
    # Copying a node's rows of the planes costs about as much as a dozen fibres.
    work = (sizes * (sizes + 12))[graph_of].cumsum()
    cuts = work.searchsorted(np.linspace(0, work.max(initial=0), threads + 1), side="right")
    shares = []
    for first, stop in pairwise(np.unique(cuts)):
        graphs = np.arange(graph_of[first], graph_of[stop - 1] + 1)
        ends = (np.clip(end - starts[graphs], 0, sizes[graphs]) for end in (first, stop))
        shares.append(np.stack([graphs, sizes[graphs], *ends], axis=1).astype(np.int64))
    return shares
