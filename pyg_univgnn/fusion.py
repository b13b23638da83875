"""Run norms, ``Linear``s, activations and sums on each entry's channels in one pass.

A function of ``GraphTensor``s is first called with stand-ins, which record its steps.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, SiLU
from torch.nn.functional import silu
from torch.nn.utils.parametrize import is_parametrized

from pyg_univgnn.algebra.rowwise import Program, Step
from pyg_univgnn.data.precision import widen
from pyg_univgnn.data.tracing import is_traced
from pyg_univgnn.ops.library import is_plain
from pyg_univgnn.ops.rowwise import has_kernel, run_rowwise
from pyg_univgnn.pointwise import has_global_hooks, has_hooks, row_norm, stock_name
from pyg_univgnn.tensor import GraphTensor


def fused(
    function: Callable[..., Sequence[GraphTensor]], *tensors: GraphTensor
) -> Sequence[GraphTensor]:
    """``function(*tensors)``, for tensors with the same rows, which must all reach a result.

    It may use what a :class:`StandIn` has, and must have no other effect, as it may be run twice.
    """
    like = tensors[0]
    if not is_traced() and has_kernel(like.values):
        with suppress(_NotFusable):
            if torch.is_autocast_enabled(like.values.device.type) or has_global_hooks():
                raise _NotFusable
            record = _Record(like)
            outs: Any = function(
                *(StandIn(record, record.given("rows", t.values)) for t in tensors)
            )
            program = Program(tuple(record.steps), tuple(each.place for each in outs))
            if results := run_rowwise(program, record.graphs, record.arguments):
                return [like._with(each) for each in results]
    return function(*tensors)


class _NotFusable(Exception):
    pass


class _Record:
    def __init__(self, like: GraphTensor) -> None:
        self.like = like
        self.graphs: Any = None
        self.steps: list[Step] = []
        self.arguments: list[Tensor] = []

    def add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def given(self, kind: str, tensor: Tensor) -> int:
        like = self.like.values
        if not is_plain(tensor) or (tensor.dtype, tensor.device) != (like.dtype, like.device):
            raise _NotFusable
        if kind == "rows" and tensor.shape[:-1] != like.shape[:1]:
            raise _NotFusable
        self.arguments.append(tensor)
        return self.add(Step(kind, tensor.size(-1), (), len(self.arguments) - 1))


class StandIn:
    """For a ``GraphTensor``. What a kernel might compute differently, or not at all, it refuses."""

    def __init__(self, record: _Record, place: int) -> None:
        self.record, self.place, self.width = record, place, record.steps[place].width

    def apply(self, function: Any) -> "StandIn":
        if function is widen:
            return self
        if isinstance(function, partial) and function.func is row_norm:
            return self._then("row_norm", eps=function.keywords["eps"])
        if has_hooks(function):
            raise _NotFusable
        if getattr(type(function), "forward", None) is Linear.forward:
            return self._linear(function)
        name = "silu" if function is silu or type(function) is SiLU else stock_name(function)
        if not name:
            raise _NotFusable
        return self._then(name)

    def graph_norm(self, eps: float, summed: int) -> "StandIn":
        like = self.record.like
        if like.order != 2 or like._local_pairs is not None:
            raise _NotFusable
        self.record.graphs = like._graphs
        return self._then("graph_norm", number=summed, eps=eps)

    def to(self, dtype: torch.dtype) -> "StandIn":
        if dtype != self.record.like.values.dtype:
            raise _NotFusable
        return self

    def __add__(self, other: "StandIn") -> "StandIn":
        return self._then("add", other)

    def __mul__(self, other: "StandIn") -> "StandIn":
        return self._then("mul", other)

    def _then(self, operation: str, *others: "StandIn", **options: Any) -> "StandIn":
        if any(each.width != self.width for each in others):
            raise _NotFusable
        step = Step(operation, self.width, (self.place, *(o.place for o in others)), **options)
        return StandIn(self.record, self.record.add(step))

    def _linear(self, linear: Linear) -> "StandIn":
        if is_parametrized(linear):  # Reading its weight may change it.
            raise _NotFusable
        record, weight, bias = self.record, linear.weight, linear.bias
        place, width = record.given("weight", weight), weight.size(0)
        if weight.shape[1:] != (self.width,) or (bias is not None and bias.shape != (width,)):
            raise _NotFusable
        reads = [self.place, record.add(Step("transpose", width, (place,)))]
        reads += [] if bias is None else [record.given("weight", bias)]
        return StandIn(record, record.add(Step("matmul", width, tuple(reads))))
