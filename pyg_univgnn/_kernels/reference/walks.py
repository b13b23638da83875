"""Sum a hidden tensor over the walks that end in each node, a chunk of walks at a time.

A walk's nodes are a tuple, and so name an entry of the hidden tensor. That entry is computed from
the pieces, and weighted by the product of the walk's edge weights.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.plan import HiddenPlan, max_steps
from pyg_univgnn._batch.tables import table
from pyg_univgnn._batch.walks import Walks
from pyg_univgnn._kernels.pointwise import Activation, with_gradient
from pyg_univgnn._kernels.reference.rows import sum_bags
from pyg_univgnn._kernels.reference.tuning import for_cpu

MIN_CHUNK = 2**15
"""The walks in a chunk. It grows with the batch's pairs of nodes, so that memory stays n²."""


class _Chunk(NamedTuple):
    """The index tables of M walks."""

    piece_rows: Tensor
    """The rows of the pieces that add up to each walk's entry, walk after walk."""
    walk_of_row: Tensor
    first_row: Tensor
    """Where each walk starts in ``piece_rows``."""
    counts: Tensor | None
    """On a device, every walk has a row for each form. Those that it does not read count 0."""
    edges: Tensor
    """``[max_steps, M]``. Shorter walks are filled up with a last id, whose weight is 1."""
    targets: Tensor
    """The row of the result that each walk adds to, by its last node and its length."""


def run(plan: HiddenPlan, walks: Walks, act: Activation, pieces: Tensor, weight: Tensor) -> Tensor:
    """Return the sums by packed node and length, ``[N, max_steps * C]``. Autograd can follow."""
    steps, num_nodes = max_steps(plan.order), walks.layout.num_rows(1)
    pieces = _as_rows(plan, pieces)
    total = pieces.new_zeros(num_nodes * steps, pieces.size(1))
    for chunk in _chunks(walks, plan):
        hidden = act(_entries(chunk, pieces)) * reduce(torch.mul, _weights(chunk, weight))
        total = total.index_add(0, chunk.targets, hidden.to(total.dtype))
    return total.view(num_nodes, steps * pieces.size(1))


def gradient(
    plan: HiddenPlan, walks: Walks, act: Activation, for_weight: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the pieces and, if asked, of the weights, by computing it all again.

    ``tensors`` are the pieces, the weights and the gradient of the sums.
    """
    shape, pieces, weight = tensors[0].shape, _as_rows(plan, tensors[0]), tensors[1]
    grad = tensors[2].reshape(-1, pieces.size(1))
    grad_pieces, grad_weight = torch.zeros_like(pieces), torch.zeros_like(weight)
    for chunk in _chunks(walks, plan):
        hidden, pull_back = with_gradient(act, _entries(chunk, pieces))
        upstream, factors = grad.index_select(0, chunk.targets), _weights(chunk, weight)
        if for_weight:
            dots = (upstream * hidden).sum(1, keepdim=True)
            for step, edges in enumerate(chunk.edges):
                others = factors[:step] + factors[step + 1 :]
                grad_weight.index_add_(0, edges, reduce(torch.mul, others, dots)[:, 0])
        entries = pull_back(upstream.mul_(reduce(torch.mul, factors)))
        grad_pieces.index_add_(0, chunk.piece_rows, _counted(chunk, entries, chunk.walk_of_row))
    return grad_pieces.view(shape), grad_weight


def _as_rows(plan: HiddenPlan, pieces: Tensor) -> Tensor:
    return pieces.reshape(-1, plan.channels(pieces.size(1)))


def _weights(chunk: _Chunk, weight: Tensor) -> list[Tensor]:
    return [weight.index_select(0, edges).unsqueeze(1) for edges in chunk.edges]


def _entries(chunk: _Chunk, pieces: Tensor) -> Tensor:
    """Return each walk's pre-activation, ``[M, C]``."""
    if not (pieces.requires_grad and torch.is_grad_enabled()):
        counts = None if chunk.counts is None else chunk.counts.to(pieces.dtype)
        return sum_bags(pieces, chunk.piece_rows, chunk.first_row, counts)
    zeros = pieces.new_zeros(len(chunk.targets), pieces.size(1))
    return zeros.index_add(0, chunk.walk_of_row, _counted(chunk, pieces, chunk.piece_rows))


def _counted(chunk: _Chunk, values: Tensor, rows: Tensor) -> Tensor:
    values = values.index_select(0, rows)
    return values if chunk.counts is None else values.mul_(chunk.counts.unsqueeze(1))


def _chunks(walks: Walks, plan: HiddenPlan) -> Iterator[_Chunk]:
    """Yield the chunks. Only the first is cached, as all would take more than n² memory."""
    size = max(walks.layout.num_rows(2), MIN_CHUNK)
    yield _first_chunk(walks, plan, 0, size)
    for start in range(size, sum(walks.counts(max_steps(plan.order))), size):
        yield _chunk(walks, plan, start, start + size)


def _chunk(walks: Walks, plan: HiddenPlan, start: int, stop: int) -> _Chunk:
    """Return a range of the walks of all lengths, numbered shortest first."""
    longest, parts = max_steps(plan.order), []
    for steps, count in enumerate(walks.counts(longest), start=1):
        nodes, ids = walks.list(steps, *(min(max(end, 0), count) for end in (start, stop)))
        start, stop = start - count, stop - count
        # An entry has `order` nodes. A walk with fewer repeats its first node to fill them, and at
        # order 1 an edge is cut down to its source.
        repeats = nodes[:1].expand(longest - steps, -1)
        tuples = torch.cat([repeats, nodes])[: plan.order]  # [order, M]
        ids = torch.cat([ids, torch.full_like(repeats, len(walks.source))])  # [max_steps, M]
        parts.append((tuples, ids, nodes[-1] * longest + (steps - 1)))
    tuples, ids, targets = (torch.cat(column, dim=-1) for column in zip(*parts, strict=True))

    # A walk reads a piece if its tuple lies on that piece's diagonal.
    forms, rows, on_diagonal = plan.broadcast.forms(plan.in_rank), [], []
    for pattern, kept in forms:
        rows.append(walks.layout.locate([tuples[pattern.index(block)] for block in kept]))
        leaders = torch.stack([tuples[pattern.index(block)] for block in pattern])
        on_diagonal.append((tuples == leaders).all(0))
    is_read = torch.stack(on_diagonal, dim=1)  # [M, forms]
    candidates = torch.stack([row * len(forms) + form for form, row in enumerate(rows)], dim=1)
    numbers = torch.arange(len(targets), device=targets.device)
    if for_cpu(targets.device.type):
        walk, form = is_read.nonzero(as_tuple=True)
        first_row = torch.searchsorted(walk, numbers)
        return _Chunk(candidates[walk, form], walk, first_row, None, ids, targets)
    # Dropping rows would make the host wait. The last form is on no diagonal: every walk reads it.
    piece_rows = candidates.where(is_read, candidates[:, -1:]).flatten()
    walk = numbers.unsqueeze(1).expand_as(is_read).flatten()
    return _Chunk(piece_rows, walk, numbers * len(forms), is_read.flatten(), ids, targets)


_first_chunk = table(_chunk)
