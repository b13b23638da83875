"""Sum a hidden tensor over the walks that end in each node: message passing at any order."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from math import comb
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.algebra.pricing import INDEX_BYTES, Pricer, Usage
from pyg_univgnn.kernels.activation import Activation
from pyg_univgnn.kernels.linear_maps import apply_linear, sum_bags
from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.tables import table

MIN_CHUNK = 2**15
"""Walks evaluated at once. Chunks grow with the batch's node pairs, so that memory stays n²."""

ENTRIES_PER_WALK = 20
"""A walk is gathered and scattered, which takes about as long as this many streamed entries."""


class Walks:
    """The walks of up to ``max_steps`` edges, numbered so that any range can be listed alone."""

    def __init__(self, edge_index: Tensor, num_nodes: int, max_steps: int) -> None:
        self.target, self.edge_ids = edge_index[1].sort(stable=True)
        self.source = edge_index[0][self.edge_ids]
        nodes = torch.arange(num_nodes + 1, device=edge_index.device)
        self.first_edge = torch.searchsorted(self.target, nodes)
        # starts[t][e] is the number of the first walk of t + 1 steps whose last edge is e.
        self.starts = []
        ending_at = torch.ones_like(nodes[1:])
        for _ in range(max_steps):
            starts = pad(ending_at[self.source].cumsum(0), (1, 0))
            ending_at = starts[self.first_edge].diff()
            self.starts.append(starts)
        self.counts: list[int] = torch.stack([starts[-1] for starts in self.starts]).tolist()

    def list(self, steps: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The nodes ``[steps + 1, M]`` and edge ids ``[steps, M]`` of a range of walks."""
        numbers = torch.arange(start, stop, device=self.source.device)
        backwards = []
        for earlier in reversed(range(steps)):
            edge = torch.searchsorted(self.starts[earlier], numbers, right=True) - 1
            backwards.append(edge)
            if earlier:
                first = self.starts[earlier - 1][self.first_edge[self.source[edge]]]
                numbers = first + numbers - self.starts[earlier][edge]
        edges = torch.stack(backwards[::-1])
        return torch.cat([self.source[edges[:1]], self.target[edges]]), self.edge_ids[edges]


class _Chunk(NamedTuple):
    """Some walks: the pieces that add up to each one's entry, its edges, and where its sum goes."""

    piece_rows: Tensor
    walk_of_row: Tensor
    first_row: Tensor
    edges: Tensor
    """``[max_steps, M]``. Shorter walks are filled up with an id past the last edge."""
    targets: Tensor


def sum_over_walks(
    plan: HiddenPlan,
    edges: Edges,
    act: Activation,
    pieces: Tensor,
    edge_weight: Tensor,
    max_steps: int,
) -> Tensor:
    """The weighted sum of hidden entries, by packed node and length: ``[N, max_steps * C]``."""
    layout = edges.graphs.layout
    num_nodes, size = layout.num_rows(1), max(layout.num_rows(2), MIN_CHUNK)
    channels = pieces.size(1) // len(plan.broadcast.forms(plan.in_rank))

    def chunk_sum(start: int, weight: Tensor, pieces: Tensor) -> Tensor:
        # Keeping the tables of every chunk would take more than n² memory.
        chunk = (_chunk if start else _first_chunk)(edges, plan, max_steps, start, start + size)
        entries = apply_linear(
            partial(sum_bags, rows=chunk.piece_rows, starts=chunk.first_row),
            partial(_spread_entries, chunk, len(pieces)),
            pieces,
        )
        product, *others = (weight.index_select(0, edge) for edge in chunk.edges)
        for other in others:
            product = product * other
        hidden = act(entries) * product.unsqueeze(1)
        return hidden.new_zeros(num_nodes * max_steps, channels).index_add_(
            0, chunk.targets, hidden
        )

    inputs = pad(edge_weight.to(pieces.dtype), (0, 1), value=1), pieces.view(-1, channels)
    count = sum(_walks(edges, max_steps).counts)
    total = chunk_sum(0, *inputs)
    if later := [partial(chunk_sum, start) for start in range(size, count, size)]:
        total = total + _Recomputed.apply(later, *inputs)
    return total.view(num_nodes, max_steps * channels)


def price_walks(
    pricer: Pricer, plan: HiddenPlan, edges: Edges, channels: int, max_steps: int
) -> Usage:
    """The first chunk, which is kept, and one of the later ones."""
    count, size = _count_walks(edges, max_steps), max(pricer.census.rows(2), MIN_CHUNK)
    first, later = min(count, size), min(max(count - size, 0), size)
    read = comb(plan.order, plan.in_rank)  # The pieces of a walk that repeats no node.
    tables, entry = INDEX_BYTES * (2 * read + max_steps + 2), pricer.bytes(channels)
    listing = INDEX_BYTES * (4 * len(plan.broadcast.forms(plan.in_rank)) + 6 * plan.order)
    totals = 2 * pricer.forms(plan.broadcast, plan.in_rank, channels)
    step = pricer.step(
        first * max(listing, 3 * entry) + later * tables,
        first * 2 * entry,
        first * (2 + read) * entry + later * (tables + 2 * entry) + (totals if later else 0),
        count * channels * ENTRIES_PER_WALK,
    )
    return step + Usage(first * tables + INDEX_BYTES * (3 + max_steps) * edges.index.size(1))


class _Recomputed(torch.autograd.Function):
    """The sum of some functions of the same inputs, each run again on the way back.

    A checkpoint for each would leave small objects between the freed chunks, and the allocator
    could then not reuse them.
    """

    @staticmethod
    def forward(ctx: Any, terms: Sequence[Callable[..., Tensor]], *inputs: Tensor) -> Tensor:
        ctx.terms = terms
        ctx.save_for_backward(*inputs)
        total = terms[0](*inputs)
        for term in terms[1:]:
            total += term(*inputs)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        create_graph, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Views, so that no gradient passes from one input to another that it was made from.
            inputs = [each.view_as(each) for each in ctx.saved_tensors]
            wanted = list(compress(inputs, needed))
            totals = [torch.zeros_like(each) for each in wanted]
            for term in ctx.terms:
                parts = torch.autograd.grad(term(*inputs), wanted, grad, create_graph=create_graph)
                for total, part in zip(totals, parts, strict=True):
                    total += part
        return None, *(totals.pop(0) if need else None for need in needed)


@table
def _count_walks(edges: Edges, max_steps: int) -> int:
    """In floating point, since parallel edges can make more walks than an int64 holds."""
    sources, targets = edges.index
    ending_at = torch.ones(len(edges.graphs.batch), dtype=torch.float32, device=sources.device)
    total = ending_at.new_zeros(())
    for _ in range(max_steps):
        ending_at = torch.zeros_like(ending_at).index_add_(0, targets, ending_at[sources])
        total += ending_at.sum()
    return int(total.nan_to_num())


@table
def _walks(edges: Edges, max_steps: int) -> Walks:
    return Walks(edges.graphs.node_rows[edges.index], len(edges.graphs.batch), max_steps)


def _chunk(edges: Edges, plan: HiddenPlan, max_steps: int, start: int, stop: int) -> _Chunk:
    """A range of the walks of all lengths, numbered shortest first."""
    walks, parts, span = _walks(edges, max_steps), [], (max_steps, start, stop)
    for steps, count in enumerate(walks.counts, start=1):
        nodes, ids = walks.list(steps, *(min(max(end, 0), count) for end in (start, stop)))
        start, stop = start - count, stop - count
        # A walk shorter than the order lingers at its first node; order 1 sees that node alone.
        lingering = nodes[:1].expand(max_steps - steps, -1)
        parts.append(
            (
                torch.cat([lingering, nodes])[: plan.order],
                torch.cat([ids, torch.full_like(lingering, edges.index.size(1))]),
                nodes[-1] * max_steps + (steps - 1),
            )
        )
    tuples, ids, targets = (torch.cat(column, dim=-1) for column in zip(*parts, strict=True))

    forms, locate = plan.broadcast.forms(plan.in_rank), edges.graphs.layout.locate
    rows, on_diagonal = [], []
    for pattern, kept in forms:
        rows.append(locate([tuples[pattern.index(block)] for block in kept]))
        leaders = torch.stack([tuples[pattern.index(block)] for block in pattern])
        on_diagonal.append((tuples == leaders).all(0))
    is_read = torch.stack(on_diagonal, dim=1)
    counts, totals = is_read.sum(1), _chunk_totals(edges, plan)
    if span not in totals:
        totals[span] = int(counts.sum())
    # nonzero() would wait for the device each time. Slot 0 takes the pieces that are not read.
    slots = is_read.flatten().cumsum(0).mul_(is_read.flatten())
    candidates = torch.stack([row * len(forms) + form for form, row in enumerate(rows)], dim=1)
    piece_rows = slots.new_empty(1 + totals[span]).scatter_(0, slots, candidates.flatten())[1:]
    walk = torch.repeat_interleave(counts, output_size=totals[span])
    return _Chunk(piece_rows, walk, counts.cumsum(0) - counts, ids, targets)


_first_chunk = table(_chunk)


@table
def _chunk_totals(edges: Edges, plan: HiddenPlan) -> dict[tuple[int, int, int], int]:
    """How many pieces each chunk reads, filled in as the chunks are first listed."""
    return {}


def _spread_entries(chunk: _Chunk, num_rows: int, entries: Tensor) -> Tensor:
    total = entries.new_zeros(num_rows, entries.size(1))
    return total.index_add_(0, chunk.piece_rows, entries.index_select(0, chunk.walk_of_row))
