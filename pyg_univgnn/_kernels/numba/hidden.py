"""Hand torch's tensors to the compiled loop, and share its work among threads."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.plan import HiddenPlan
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import loops
from pyg_univgnn._kernels.numba.planes import BLOCK, ENTRY, JK, WIDTH, Forms, padded, plane_columns
from pyg_univgnn._kernels.numba.shares import divide, first_rows
from pyg_univgnn._kernels.numba.threads import run_together


def accepts(plan: HiddenPlan, act: str) -> bool:
    return plan.order == 3 and act in ("relu", "sigmoid")


def run(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, lower: Tensor, pieces: Tensor
) -> tuple[Tensor, Tensor]:
    cube = _Cube(plan, layout, act, mean, lower, pieces)
    nodes, *pairs = cube.pool(False, cube.pieces, cube.target)
    return nodes, pairs[0] if pairs else nodes.new_empty(0, 0)


def gradient(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    cube = _Cube(plan, layout, act, mean, *tensors[:2])
    grads = cube.given(cube.target, tensors[2 : 2 + plan.out_rank])
    *lower, pieces = cube.pool(True, grads, cube.source)
    return lower[0] if lower else pieces.new_empty(0, 0), pieces


class _Side(NamedTuple):
    """The forms that the cube is given or pooled as."""

    route: Route
    ranks: tuple[int, ...]
    mean: bool


class _Cube:
    """The loop reads and writes ranks 1 and 2 at once, which saves passes over the larger."""

    def __init__(
        self, plan: HiddenPlan, layout: Layout, act: str, mean: bool, lower: Tensor, pieces: Tensor
    ) -> None:
        self.layout, self.relu = layout, act == "relu"
        self.channels = pieces.size(1) // len(plan.broadcast.forms(plan.in_rank))
        self.width = padded(self.channels)
        ranks, given = ((1, 2), (lower, pieces)) if lower.size(1) else ((plan.in_rank,), (pieces,))
        self.source = _Side(plan.broadcast, ranks, False)
        self.target = _Side(plan.pool, tuple(range(1, plan.out_rank + 1)), mean)
        self.pieces = self.given(self.source, given)

    def given(self, side: _Side, matrices: Sequence[Tensor]) -> Forms:
        levels = [matrix.detach().unflatten(1, (-1, self.channels)) for matrix in matrices]
        if missing := self.width - self.channels:
            levels = [pad(level, (0, missing)) for level in levels]
        return self._forms(side, [level.contiguous() for level in levels])

    def _forms(self, side: _Side, levels: Sequence[Tensor]) -> Forms:
        arrays = {rank: level.numpy() for rank, level in zip(side.ranks, levels, strict=True)}
        nodes, pairs = (
            arrays.get(rank, np.empty((0, 0, self.width), np.float32)) for rank in (1, 2)
        )
        columns = plane_columns(side.route, side.ranks)
        return Forms(nodes, pairs, columns, first_rows(self.layout), side.mean)

    def pool(self, backward: bool, grads: Forms, side: _Side) -> list[Tensor]:
        levels = [
            empty(self.layout.num_rows(rank), len(side.route.forms(rank)), self.width)
            for rank in side.ranks
        ]
        out = self._forms(side, levels)
        out.nodes.fill(0)
        spans, cuts = divide(self.layout, self.width)
        shares = [_Share(spans[first:stop], out) for first, stop in pairwise(cuts)]
        loop = loops("hidden").run
        loop = partial(loop, self.relu, backward, (self.pieces, grads))
        run_together([partial(share.run, loop) for share in shares])
        for share in shares:
            share.add_spill()
        return [level[..., : self.channels].flatten(1) for level in levels]


class _Share:
    """One thread's run of nodes i.

    If it starts in the middle of a graph, another thread writes the same sums over i. Those go to
    a *spill* instead: all the forms at rank 1, and the JK plane alone at rank 2.
    """

    def __init__(self, spans: NDArray[np.int64], out: Forms) -> None:
        self.spans, self.out, self.spill = spans, out, None
        largest = int(spans[-1, 1])  # Graphs ascend in size.
        self.rows = empty(3, BLOCK, JK * largest * WIDTH).numpy()
        self.jk = empty(3, largest**2 * WIDTH).numpy()
        _, n, first, _ = spans[0].tolist()
        if first:
            _, count, width = out.nodes.shape
            columns = out.columns.copy()
            columns[JK, ENTRY] = min(columns[JK, ENTRY], 0)
            self.spill = out._replace(
                nodes=np.zeros((n if count else 0, count, width), np.float32),
                pairs=empty(n**2 if len(out.pairs) else 0, 1, width).numpy(),
                columns=columns,
                first_rows=np.zeros_like(out.first_rows),
            )

    def run(self, loop: Callable[..., None]) -> None:
        spans, out, spill = self.spans, self.out, self.spill
        if spill is not None:
            own = out._replace(nodes=spill.nodes, first_rows=out.first_rows * [0, 1])
            loop(own, spill, spans[:1], self.rows, self.jk)
            spans = spans[1:]
        loop(out, out, spans, self.rows, self.jk)

    @np.errstate(all="ignore")  # Torch does not warn of NaN or infinity either.
    def add_spill(self) -> None:
        out, spill = self.out, self.spill
        if spill is None:
            return
        node, pair = out.first_rows[self.spans[0, 0]]
        out.nodes[node : node + len(spill.nodes)] += spill.nodes
        if len(spill.pairs):
            out.pairs[pair : pair + len(spill.pairs), out.columns[JK, ENTRY]] += spill.pairs[:, 0]
