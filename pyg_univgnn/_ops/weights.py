"""Translate an equivariant map's stored weights to the basis and the order in which they run."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.partitions import moebius
from pyg_univgnn._algebra.plan import plan_linear
from pyg_univgnn._batch.tracing import constant, is_traced


def to_diagram(weight: Tensor, positions: int, basis: str) -> Tensor:
    """Return in the diagram basis a weight that has a row for each partition of ``positions``."""
    if basis == "diagram":
        return weight
    orbit, diagram, coefficient = _table(_moebius_terms, weight.device, positions)
    terms = weight.flatten(1).index_select(0, orbit) * coefficient.unsqueeze(1)
    return torch.zeros_like(weight.flatten(1)).index_add_(0, diagram, terms).view_as(weight)


def by_stage(weight: Tensor, in_order: int, out_order: int) -> Tensor:
    """Return the operators' weights in the order in which the plan's stages use them."""
    return weight.index_select(0, _table(_stage_order, weight.device, in_order, out_order))


def _table(build: Callable[..., Any], device: torch.device, *args: int) -> Tensor:
    """Return a constant tensor. Weight averaging and ``to_empty`` would overwrite a buffer."""
    return torch.tensor(build(*args), device=device) if is_traced() else _kept(build, device, *args)


@cache
@torch.inference_mode(False)
def _kept(build: Callable[..., Any], device: torch.device, *args: int) -> Tensor:
    return torch.tensor(build(*args), device=device)


@constant
def _moebius_terms(positions: int) -> tuple[tuple[int, ...], ...]:
    return tuple(zip(*moebius(positions), strict=True))


@constant
def _stage_order(in_order: int, out_order: int) -> tuple[int, ...]:
    stages = plan_linear(Basis(in_order, out_order)).stages
    return tuple(place for stage in stages for place in stage.operators)
