"""Mix channels between pooling and broadcasting, where the tensors are smallest."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import LinearPlan, Stage
from pyg_univgnn.algebra.pooling import Route
from pyg_univgnn.kernels.linear_maps import apply_linear, sum_bags
from pyg_univgnn.kernels.memory import product
from pyg_univgnn.kernels.routes import broadcast
from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.precision import widen
from pyg_univgnn.packed.tables import table

Permutations = tuple[tuple[int, ...], ...]


class Term(NamedTuple):
    """One stage's share of a linear map's output, not yet multiplied out."""

    stage: Stage
    sources: Tensor
    weight: Tensor
    bias: Tensor | None
    wide: bool
    """Whether the product must stay in single precision."""


def split_terms(
    plan: LinearPlan, pooled: Sequence[Tensor], weight: Tensor, bias: Tensor | None, sums: bool
) -> list[Term]:
    """``weight`` is in the diagram basis, with its operators in the order of the plan's stages."""
    wide = sums and product_dtype(weight) == torch.float16  # Its range ends at 65,504.
    weight = widen(weight) if wide else weight
    weights = weight.split([len(stage.operators) for stage in plan.stages])
    # The targets of rank 0 are the bias patterns, in the same order.
    return [
        Term(stage, sources.to(weight.dtype), stage_weight, None if stage.rank else bias, wide)
        for stage, sources, stage_weight in zip(plan.stages, pooled, weights, strict=True)
    ]


def mix(route: Route, layout: Layout, terms: Sequence[Term], rank: int) -> Tensor:
    """The sum of the terms, as the route's forms of ``rank``, in at least single precision."""
    first, *others = sorted(terms, key=lambda term: term.stage.rank)
    total, reached = _add_term(None, layout, first), first.stage.rank
    for term in others:
        total = _add_term(broadcast(route, layout, total, reached, term.stage.rank), layout, term)
        reached = term.stage.rank
    return broadcast(route, layout, total, reached, rank)


def product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of a matrix product with ``weight``, which autocast may narrow."""
    device = weight.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def _add_term(total: Tensor | None, layout: Layout, term: Term) -> Tensor:
    """One matrix product, with the permutations on its narrower side. Overwrites ``total``."""
    stage, sources, weight, bias, wide = term
    if wide:
        with torch.autocast(weight.device.type, enabled=False):
            return _add_term(total, layout, term._replace(wide=False))
    count, (_, in_channels, out_channels) = len(stage.permutations), weight.shape
    grid = weight.view(count, len(stage.sources), len(stage.targets), in_channels, out_channels)
    in_width, out_width = sources.size(1), len(stage.targets) * out_channels
    forward, inverse = (layout, stage.permutations), (layout, stage.inverses)

    if count > 1 and in_width > out_width:
        products = product(sources, grid.permute(1, 3, 0, 2, 4).reshape(in_width, -1))
        added = apply_linear(partial(_collect, *forward), partial(_spread, *inverse), products)
    else:
        if count > 1:
            sources = apply_linear(partial(_spread, *forward), partial(_collect, *inverse), sources)
        matrix = grid.transpose(2, 3).reshape(-1, out_width)
        if total is not None and bias is None and total.dtype == product_dtype(weight):
            return total.addmm_(sources, matrix)
        added = product(sources, matrix)
    added = widen(added) if bias is None else widen(added) + bias.flatten()
    return added if total is None else total.add_(added)


def _spread(layout: Layout, permutations: Permutations, values: Tensor) -> Tensor:
    """Every permutation of ``values``, side by side."""
    gathered = values.contiguous().index_select(0, _permuted_rows(layout, permutations))
    return gathered.view(len(values), len(permutations) * values.size(1))


def _collect(layout: Layout, permutations: Permutations, values: Tensor) -> Tensor:
    """The sum of the column blocks of ``values``, each under its own permutation."""
    blocks = values.reshape(-1, values.size(1) // len(permutations))
    return sum_bags(blocks, *_permuted_bags(layout, permutations))


@table
def _permuted_rows(layout: Layout, permutations: Permutations) -> Tensor:
    return torch.stack([layout.select(len(axes), axes) for axes in permutations], dim=1).flatten()


@table
def _permuted_bags(layout: Layout, permutations: Permutations) -> tuple[Tensor, Tensor]:
    count, rows = len(permutations), _permuted_rows(layout, permutations)
    blocks = torch.arange(count, device=rows.device).add(rows.view(-1, count), alpha=count)
    return blocks.flatten(), layout.rows(len(permutations[0])) * count
