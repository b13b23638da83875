"""Pool and broadcast along a route, on packed rows.

The forms of a rank are one ``[rows, forms * C]`` matrix. Seen as ``[rows * forms, C]``, it is a
table from which one ``embedding_bag`` makes the matrix of the next rank, down or up. A *bag* is
the list of the table's rows that add up to one row of the result.
"""

from bisect import bisect_left

import torch
from torch import Tensor

from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.tables import table
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._batch.transfer import upload
from pyg_univgnn._kernels.reference.rows import sum_bags


def follow(route: Route, layout: Layout, forms: Tensor, rank: int, to_rank: int) -> Tensor:
    """Return the forms pooled down to ``to_rank``, or added into their ancestors of that rank."""
    for lower in reversed(range(to_rank, rank)):
        forms = _descend(layout, _shared(route, lower), lower, forms)
    for lower in range(rank, to_rank):
        forms = _ascend(layout, _shared(route, lower), lower, forms)
    return forms


def average(route: Route, rows: Layout | Packing, sums: Tensor, rank: int) -> Tensor:
    """Return the means, given the summed forms of ``rank``. A mean of nothing is zero."""
    if rank == route.order:
        return sums
    divisors = _num_terms(rows, route, rank, sums.dtype)
    return (sums.unflatten(1, (divisors.size(1), -1)) / divisors).flatten(1)


@constant
def summed_axes(order: int, max_rank: int, rank: int) -> tuple[int, ...]:
    """Return the number of summed axes in each of a route's forms of ``rank``."""
    return tuple(len(form.summed) for form in Route(order, max_rank).forms(rank))


@table
def _num_terms(rows: Layout | Packing, route: Route, rank: int, dtype: torch.dtype) -> Tensor:
    sizes = rows.graph_size(rank).clamp(min=1).to(dtype)
    powers = upload(summed_axes(*route, rank), sizes.device)
    return sizes.view(-1, 1, 1).pow(powers.unsqueeze(1))


def _shared(route: Route, rank: int) -> Route:
    """Return one route for all that agree from ``rank + 1`` to ``rank``, so they share tables."""
    complete = rank + 1 if rank + 1 < route.order else rank
    return Route(route.order, min(route.max_rank, complete))


def _descend(layout: Layout, route: Route, rank: int, above: Tensor) -> Tensor:
    count, rows = len(route.forms(rank)), layout.num_rows(rank)
    channels = above.size(1) // len(route.forms(rank + 1))
    sums = sum_bags(above.reshape(-1, channels), *_descent_bags(layout, route, rank))
    return sums.view(count, rows, channels).transpose(0, 1).reshape(rows, count * channels)


def _ascend(layout: Layout, route: Route, rank: int, below: Tensor) -> Tensor:
    channels = below.size(1) // len(route.forms(rank))
    below = below.reshape(-1, channels)
    total = sum_bags(below, *_ascent_bags(layout, route, rank))
    if rank:  # Rank 0 has no diagonals.
        sources, targets = _diagonal_rows(layout, route, rank)
        total.index_add_(0, targets, below.index_select(0, sources))
    return total.view(layout.num_rows(rank + 1), len(route.forms(rank + 1)) * channels)


@table
def _descent_bags(layout: Layout, route: Route, rank: int) -> tuple[Tensor, Tensor]:
    """Return a bag for each form and then each row: a fibre of its parent, or one entry of it."""
    parents, sizes = _columns(route, rank + 1), layout.graph_size(rank)
    ones, rows, lengths = torch.ones_like(sizes), [], []
    for step in route.steps(rank):
        order, length = (rank, ones) if step.summed_axis is None else (rank + 1, sizes)
        rows.append(layout.select(order, step.axes) * len(parents) + parents[step.parent])
        lengths.append(length)
    length = torch.cat(lengths)
    return torch.cat(rows), length.cumsum(0) - length


@table
def _ascent_bags(layout: Layout, route: Route, rank: int) -> tuple[Tensor, Tensor]:
    """Return a bag for each row and then each parent: an entry of each form that sums it."""
    children, parents = _columns(route, rank), _columns(route, rank + 1)
    steps = [step for step in route.steps(rank) if step.summed_axis is not None]
    steps.sort(key=lambda step: step.parent)
    rows = torch.stack(
        [layout.select(rank + 1, tuple(map(step.axes.index, range(rank)))) for step in steps], dim=1
    )
    rows = rows.mul_(len(children)).add_(upload([children[s.child] for s in steps], rows.device))
    firsts = [bisect_left(steps, parent, key=lambda step: step.parent) for parent in parents]
    starts = layout.rows(rank + 1).unsqueeze(1) * len(steps) + upload(firsts, rows.device)
    return rows.flatten(), starts.flatten()


@table
def _diagonal_rows(layout: Layout, route: Route, rank: int) -> tuple[Tensor, Tensor]:
    """Return the rows of the forms that are diagonals, and those entries' rows in the parents."""
    children, parents = _columns(route, rank), _columns(route, rank + 1)
    steps = [step for step in route.steps(rank) if step.summed_axis is None]
    sources = [layout.rows(rank) * len(children) + children[step.child] for step in steps]
    targets = [layout.select(rank, s.axes) * len(parents) + parents[s.parent] for s in steps]
    return torch.cat(sources), torch.cat(targets)


def _columns(route: Route, rank: int) -> dict[Pooling, int]:
    return {form: column for column, form in enumerate(route.forms(rank))}
