"""Sum a hidden tensor over the walks that end in each node: message passing at any order."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import HiddenPlan
from pyg_univgnn.kernels.hidden import Activation
from pyg_univgnn.packed.layout import Layout

MIN_CHUNK = 2**15
"""Walks evaluated at once. Chunks grow with the batch's node pairs, so that memory stays n²."""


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
            starts = torch.nn.functional.pad(ending_at[self.source].cumsum(0), (1, 0))
            ending_at = starts[self.first_edge].diff()
            self.starts.append(starts)

    def count(self, steps: int) -> int:
        return int(self.starts[steps - 1][-1])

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


def sum_over_walks(
    plan: HiddenPlan,
    layout: Layout,
    act: Activation,
    pieces: Sequence[Tensor],
    edge_index: Tensor,
    edge_weight: Tensor,
    max_steps: int,
) -> Tensor:
    """For each node and each length, the weighted sum of hidden entries: ``[N, max_steps * C]``.

    ``pieces`` are the roots of ``plan.merge``, and nodes are numbered as in ``layout``.
    """
    shape = layout.num_rows(1), pieces[0].size(1)
    walks = Walks(edge_index, shape[0], max_steps)

    def chunk_sum(steps: int, start: int, stop: int, weight: Tensor, *pieces: Tensor) -> Tensor:
        nodes, edges = walks.list(steps, start, stop)
        # A walk shorter than the order lingers at its first node; order 1 sees that node alone.
        tuples = ([nodes[0]] * (plan.order - len(nodes)) + list(nodes))[: plan.order]
        hidden = act(_entries(plan, layout, pieces, tuples))
        for edge in edges:
            hidden = hidden * weight[edge].unsqueeze(1)
        return hidden.new_zeros(shape).index_add_(0, nodes[-1], hidden)

    size = max(layout.num_rows(2), MIN_CHUNK)
    sums = []
    for steps in range(1, max_steps + 1):
        count = walks.count(steps)
        first, *others = (
            partial(chunk_sum, steps, start, min(start + size, count))
            for start in range(0, max(count, 1), size)
        )
        total = first(edge_weight, *pieces)
        sums.append(total + _Recomputed.apply(others, edge_weight, *pieces) if others else total)
    return torch.cat(sums, dim=1)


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


def _entries(
    plan: HiddenPlan, layout: Layout, pieces: Sequence[Tensor], tuples: list[Tensor]
) -> Tensor:
    """The pre-activation at the given tuples of nodes."""
    total = pieces[0].new_zeros(len(tuples[0]), pieces[0].size(1))
    for (pattern, kept), piece in zip(plan.merge.roots, pieces, strict=True):
        leaders = [pattern.index(block) for block in pattern]
        ties = [tuples[axis] == tuples[lead] for axis, lead in enumerate(leaders) if axis != lead]
        rows = layout.locate([tuples[pattern.index(block)] for block in kept])
        if ties:
            hits = torch.stack(ties).all(0).nonzero().squeeze(1)
            total.index_add_(0, hits, piece.index_select(0, rows[hits]))
        else:
            total += piece.index_select(0, rows)
    return total
