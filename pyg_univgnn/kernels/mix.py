"""Mix channels between pooling and broadcasting, where the tensors are smallest."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from pyg_univgnn.algebra.plan import LinearPlan, Stage
from pyg_univgnn.packed.layout import Layout


def mix(
    plan: LinearPlan,
    layout: Layout,
    pooled: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    mean: bool,
) -> list[Tensor]:
    """From the leaves of ``plan.pool`` to the leaves of ``plan.broadcast``.

    ``weight`` is in the diagram basis, with its operators in the order of the plan's stages.
    """
    forms = iter(pooled)
    weights = weight.split([len(stage.operators) for stage in plan.stages])
    pieces: list[Tensor] = []
    for stage, stage_weight in zip(plan.stages, weights, strict=True):
        sources = list(islice(forms, len(stage.sources)))
        if mean:
            sources = [
                form / layout.num_terms(stage.rank, len(source.summed), form.dtype)
                if source.summed
                else form
                for source, form in zip(stage.sources, sources, strict=True)
            ]
        mixed = _mix_stage(stage, layout, _join(sources).to(weight.dtype), stage_weight)
        if stage.rank == 0 and bias is not None:
            # The targets of rank 0 are the bias patterns, in the same order.
            mixed = mixed + bias.flatten().to(mixed.dtype)
        pieces += _split(mixed, len(stage.targets))
    return pieces


def _mix_stage(stage: Stage, layout: Layout, sources: Tensor, weight: Tensor) -> Tensor:
    """One matrix product, with the axis permutations applied on its narrower side."""
    _, in_channels, out_channels = weight.shape
    grid = weight.view(-1, len(stage.sources), len(stage.targets), in_channels, out_channels)
    matrices = grid.transpose(2, 3).flatten(3).flatten(1, 2)
    _, in_width, out_width = matrices.shape

    def permute(values: Tensor, axes: tuple[int, ...]) -> Tensor:
        if axes == stage.permutations[0]:  # The identity sorts first.
            return values
        return values.index_select(0, layout.select(stage.rank, axes))

    if in_width < out_width:
        return _join([permute(sources, axes) for axes in stage.permutations]) @ matrices.flatten(
            0, 1
        )
    first, *others = (
        permute(sources @ matrix, axes)
        for matrix, axes in zip(matrices, stage.permutations, strict=True)
    )
    return sum(others, first)


# cat and chunk copy even a single tensor, one on the way forward and the other on the way back.


def _join(columns: list[Tensor]) -> Tensor:
    return torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]


def _split(values: Tensor, parts: int) -> Sequence[Tensor]:
    return values.chunk(parts, dim=1) if parts > 1 else [values]
