"""Launch the compiled loop over a hidden tensor of order 3, forwards or backwards.

The loop reads and writes the forms of ranks 1 and 2 at once, which saves passes over the larger.

Threads take runs of the nodes i. A run that starts in the middle of a graph would write the same
sums over i as the run before it, so it writes them to a *spill*, which is added afterwards. A spill
has all the forms of rank 1, and the JK plane alone at rank 2.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from torch import Tensor

from pyg_univgnn._algebra.plan import HiddenPlan
from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba import hidden_loop
from pyg_univgnn._kernels.numba.hidden_loop import BLOCK, COLUMN, DIAGONAL, ENTRY, JK, ROW, Forms
from pyg_univgnn._kernels.numba.loops import WIDTH, Integers, padded, whole_vectors
from pyg_univgnn._kernels.numba.shares import count_threads, divide, starts_of
from pyg_univgnn._kernels.numba.threads import run_shares

PLANES = (
    Pooling((0, 1, 2), (0, 1)),
    Pooling((0, 1, 2), (0, 2)),
    Pooling((0, 0, 1), (0, 1)),
    Pooling((0, 1, 0), (0, 1)),
    Pooling((0, 1, 1), (0, 1)),
    Pooling((0, 1, 2), (1, 2)),
)
"""The form of each plane, in the loop's order."""


def accepts(plan: HiddenPlan, act: str) -> bool:
    return plan.order == 3 and act in ("relu", "sigmoid")


def run(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the forms of ranks 1 and 2: of the cube, or with ``grads`` of its input's gradient."""
    lower, pieces, *grads = tensors
    channels = plan.channels(pieces.size(1))
    matrices = (lower, pieces) if plan.in_rank == 2 else (pieces, lower)
    source = _as_forms(plan.broadcast, matrices, channels, False)
    if grads:
        inputs = [source, _as_forms(plan.pool, grads, channels, mean)]
        counts = source.nodes.shape[1], source.pairs.shape[1]
        return _pool(layout, act, inputs, plan.broadcast, counts, channels, False)
    counts = len(plan.pool.forms(1)), len(plan.pool.forms(2)) if plan.out_rank == 2 else 0
    return _pool(layout, act, [source], plan.pool, counts, channels, mean)


def gradient(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    nodes, pairs = run(plan, layout, act, mean, *tensors)
    return (nodes, pairs) if plan.in_rank == 2 else (pairs, nodes)


def _as_forms(route: Route, matrices: Sequence[Tensor], channels: int, mean: bool) -> Forms:
    """Return the matrices of ranks 1 and 2 as the loop reads them. An absent one has no columns."""
    nodes, pairs = (whole_vectors(x.unflatten(1, (-1, channels))).numpy() for x in matrices)
    return Forms(nodes, pairs, _columns(route, nodes.shape[1] > 0, pairs.shape[1] > 0), mean)


def _pool(
    layout: Layout,
    act: str,
    inputs: Sequence[Forms],
    route: Route,
    counts: tuple[int, int],
    channels: int,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    """Return the route's forms of ranks 1 and 2, of which there are ``counts``.

    They pool the hidden tensor, or if ``inputs`` has a gradient too, that of its pre-activation.
    """
    width, n = padded(channels), layout.census.largest
    spans, cuts = divide(layout, count_threads(layout, width))
    threads, firsts = len(cuts) - 1, (starts_of(layout, 1), starts_of(layout, 2))
    nodes = empty(layout.num_rows(1), counts[0], width).zero_()
    pairs = empty(layout.num_rows(2), counts[1], width)
    columns = _columns(route, counts[0] > 0, counts[1] > 0)
    out = Forms(nodes.numpy(), pairs.numpy(), columns, mean)

    # Every share but the first has room for a spill.
    spilt_nodes = empty(max(threads - 1, 0), n, counts[0], width).zero_()
    spilt_pairs = empty(len(spilt_nodes), n**2, min(counts[1], 1), width)
    spills = Forms(spilt_nodes.numpy(), spilt_pairs.numpy(), columns.copy(), mean)
    spills.columns[JK, ENTRY] = 0 if counts[1] else -1

    rows, jk = empty(threads, 3, BLOCK, JK * n * WIDTH), empty(threads, 3, n**2 * WIDTH)
    forms, scratch = (inputs[0], inputs[-1], out, spills), (rows.numpy(), jk.numpy())
    options = act == "relu", len(inputs) > 1
    run_shares(hidden_loop.run, threads, *options, forms, firsts, (spans, cuts), scratch)
    for spill, (graph, size, start, _) in enumerate(spans[cuts[1:-1]].tolist()):
        if start:
            nodes.narrow(0, firsts[0][graph], size).add_(spilt_nodes[spill, :size])
        if start and counts[1]:
            plane = pairs[:, columns[JK, ENTRY]].narrow(0, firsts[1][graph], size**2)
            plane.add_(spilt_pairs[spill, : size**2, 0])
    results = [x[..., :channels].flatten(1) if x.size(1) else empty(0, 0) for x in (nodes, pairs)]
    return results[0], results[1]


@cache
def _columns(route: Route, has_nodes: bool, has_pairs: bool) -> Integers:
    """Return the ``columns`` of the route's forms."""
    columns = np.full((len(PLANES), 4), -1, np.int64)
    for column, step in enumerate(route.steps(1) if has_nodes else ()):
        way = {1: ROW, 0: COLUMN, None: DIAGONAL}[step.summed_axis]
        columns[PLANES.index(step.parent), way] = column
    for column, form in enumerate(route.forms(2) if has_pairs else ()):
        columns[PLANES.index(form), ENTRY] = column
    return columns
