"""Sum a hidden tensor over the walks that end in each node: message passing at any order."""

from collections.abc import Sequence
from math import comb
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.plan import HiddenPlan, max_steps, plan_hidden
from pyg_univgnn._algebra.pricing import INDEX_BYTES, Pricer, Usage
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.tables import shared
from pyg_univgnn._batch.walks import Walks
from pyg_univgnn._kernels.pointwise import Activation, from_key, key_of
from pyg_univgnn._kernels.reference import tuning, walks
from pyg_univgnn._ops.routes import num_forms
from pyg_univgnn._ops.twins import define_streamed

ENTRIES_PER_WALK = 20
"""A walk is gathered and scattered, which takes about as long as this many streamed entries."""


def sum_over_walks(
    order: int, edges: Edges, act: Activation, pieces: Tensor, edge_weight: Tensor
) -> Tensor:
    """The weighted sum of hidden entries, by packed node and length: ``[N, max_steps * C]``."""
    graphs, weight = edges.graphs, pad(edge_weight.to(pieces.dtype), (0, 1), value=1)
    return _sums(pieces, weight, edges.key(), graphs.key, graphs.num_rows(1), order, key_of(act))


def price_walks(pricer: Pricer, plan: HiddenPlan, channels: int) -> Usage:
    """One chunk at a time, beside the first one's tables, which are kept."""
    steps = max_steps(plan.order)
    count, size = pricer.count_walks(steps), max(pricer.census.rows(2), walks.MIN_CHUNK)
    first, later = min(count, size), min(max(count - size, 0), size)
    forms = len(plan.broadcast.forms(plan.in_rank))
    # A CPU lists only the pieces that a walk reads, and most walks repeat no node.
    read = comb(plan.order, plan.in_rank) if tuning.for_cpu(pricer.device) else forms
    tables, entry = INDEX_BYTES * (2 * read + steps + 2), pricer.bytes(channels)
    listing = INDEX_BYTES * (4 * forms + 6 * plan.order)
    step = pricer.step(
        first * max(listing, 3 * entry) + later * tables,
        0,
        first * (4 + read) * entry + later * (tables + listing),
        count * channels * ENTRIES_PER_WALK,
    )
    return step + Usage(first * tables + INDEX_BYTES * (7 + steps) * pricer.num_edges)


def _case(pieces: Tensor, *options: Any) -> tuple[HiddenPlan, Walks, Activation]:
    edges, sizes, _, order, act = options
    return plan_hidden(2, order, 1), shared(Walks, pieces.device, edges, sizes), from_key(act)


def _run(pieces: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return walks.run(*_case(pieces, *options), pieces, weight)


def _run_gradient(grad: Tensor, pieces: Tensor, weight: Tensor, *rest: Any) -> Sequence[Tensor]:
    *options, needs = rest
    return walks.gradient(*_case(pieces, *options), needs[1], pieces, weight, grad)


def _shape(pieces: Tensor, *others: Any) -> Tensor:
    *_, rows, order, _ = others
    plan = plan_hidden(2, order, 1)
    channels = pieces.size(1) // num_forms(plan.broadcast, plan.in_rank)
    return pieces.new_empty(rows, max_steps(order) * channels)


_sums = define_streamed(
    "walk_sums(Tensor pieces, Tensor weight, Tensor edges, Tensor sizes, SymInt rows, int order, "
    "str act) -> Tensor",
    _run,
    _shape,
    _run_gradient,
    lambda *args: [_run(*args)],
    num_inputs=2,
)
