"""Run norms, ``Linear``s, activations and sums on the rows of some matrices in one pass.

A function of the matrices is first called with stand-ins, which record its steps.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, SiLU
from torch.nn.functional import linear, silu

from pyg_univgnn._algebra.rowwise import Program, Step, shapes_of
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels.pointwise import has_global_hooks, row_norm, runs_like, stock_name
from pyg_univgnn._ops.library import is_plain
from pyg_univgnn._ops.rowwise import has_kernel, run_rowwise
from pyg_univgnn.functional.rows import graph_norm
from pyg_univgnn.tensor import GraphTensor


def fused(function: Callable[..., Sequence[Tensor]], *matrices: Tensor) -> Sequence[Tensor]:
    """``function(*matrices)``, each of which must reach a result.

    It may use ``+``, ``*``, ``to`` and :func:`through`, and must do nothing else: it can run twice.
    """
    if _may_fuse(matrices[0]):
        with suppress(_NotFusable):
            record = _Record(matrices[0])
            outs: Any = function(*[_StandIn(record, record.given("rows", m)) for m in matrices])
            if results := record.run(tuple(each.place for each in outs)):
                return results
    return function(*matrices)


def through(rows: Any, *functions: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply each in turn. A user's function or hook never sees a stand-in."""
    for function in functions:
        rows = rows.apply(function) if isinstance(rows, _StandIn) else function(rows)
    return rows


def chain(rows: Tensor, *functions: Callable[[Tensor], Tensor]) -> Tensor:
    """:func:`through`, fused."""
    return fused(lambda x: [through(x, *functions)], rows)[0]


def norm_of_graphs(rows: Tensor, like: GraphTensor, eps: float, summed: int = 0) -> Tensor:
    """``graph_norm`` of other values of ``like``."""
    return graph_norm(like.with_values(rows), eps, summed=summed).values


def _may_fuse(like: Tensor) -> bool:
    if is_traced() or like.dtype != torch.float32 or not has_kernel(like):
        return False
    return not (torch.is_autocast_enabled(like.device.type) or has_global_hooks())


_PARTIALS = ("matmul", linear), ("row_norm", row_norm), ("graph_norm", norm_of_graphs)


def _name_of(function: Any) -> str:
    """Empty for a function that a kernel might compute differently, or not at all."""
    if isinstance(function, partial):
        name = next((name for name, known in _PARTIALS if function.func is known), "")
        return "" if function.args else name
    if runs_like(function, Linear):
        # A parametrisation adds a property to the class, and reading that may change it.
        return (
            "" if hasattr(type(function), "weight") or hasattr(type(function), "bias") else "matmul"
        )
    return "silu" if function is silu or runs_like(function, SiLU) else stock_name(function)


class _NotFusable(Exception):
    pass


class _Record:
    def __init__(self, like: Tensor) -> None:
        self.like = like
        self.graphs: Any = None
        self.steps: list[Step] = []
        self.arguments: list[Tensor] = []
        self.beforehand: list[tuple[int, int, Callable[[Tensor], Tensor]]] = []
        """The steps of an argument and of a function of it, which runs on its own."""

    def run(self, results: tuple[int, ...]) -> Sequence[Tensor] | None:
        program, arguments = Program(tuple(self.steps), results), self.arguments
        if self.beforehand and not has_kernel(self.like, shapes_of(program)):
            return None
        for source, place, function in self.beforehand:
            old, new = self.steps[source].number, self.steps[place].number
            arguments[new] = function(arguments[new])
            if source not in results and not any(source in step.reads for step in self.steps):
                arguments[old] = arguments[old].detach()
        return run_rowwise(program, self.graphs, arguments)

    def add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def given(self, kind: str, tensor: Tensor) -> int:
        like = self.like
        if not is_plain(tensor):
            raise _NotFusable
        if tensor.dtype != like.dtype or tensor.device != like.device:
            raise _NotFusable
        if (
            not tensor.dim()
            or not tensor.numel()
            or (kind == "rows" and tensor.shape[:-1] != like.shape[:1])
        ):
            raise _NotFusable
        self.arguments.append(tensor)
        height = 0 if kind == "rows" else tensor.shape[:-1].numel()
        return self.add(Step(kind, tensor.size(-1), (), len(self.arguments) - 1, height=height))


class _StandIn:
    def __init__(self, record: _Record, place: int) -> None:
        self.record, self.place, self.width = record, place, record.steps[place].width
        self.dtype = record.like.dtype

    def apply(self, function: Any) -> "_StandIn":
        if function is widen:
            return self
        if not (name := _name_of(function)):
            raise _NotFusable
        options = function.keywords if isinstance(function, partial) else {}
        if name == "matmul":
            return self._linear(**options or {"weight": function.weight, "bias": function.bias})
        if isinstance(eps := options.get("eps", 0.0), Tensor) or not eps >= 0:
            raise _NotFusable
        if name == "graph_norm":
            like = options["like"]
            shapes = ((1, max(self.width, 16)),)  # A narrower row fills a vector too.
            is_dense = like.order == 2 and like._local_pairs is None
            if not (is_dense and has_kernel(like.values, shapes, like._graphs.layout.census)):
                return self._beforehand(function)
            like._with(self.record.like)._check_rows()
            self.record.graphs = like._graphs
        return self._then(name, number=options.get("summed", 0), eps=eps)

    def to(self, dtype: torch.dtype) -> "_StandIn":
        if dtype != self.dtype:
            raise _NotFusable
        return self

    def __add__(self, other: "_StandIn") -> "_StandIn":
        return self._then("add", other)

    def __mul__(self, other: "_StandIn") -> "_StandIn":
        return self._then("mul", other)

    def _then(self, operation: str, *others: "_StandIn", **options: Any) -> "_StandIn":
        if any(each.width != self.width for each in others):
            raise _NotFusable
        step = Step(operation, self.width, (self.place, *[o.place for o in others]), **options)
        return _StandIn(self.record, self.record.add(step))

    def _beforehand(self, function: Callable[[Tensor], Tensor]) -> "_StandIn":
        record, step = self.record, self.record.steps[self.place]
        if not step.is_argument or any(self.place == each[1] for each in record.beforehand):
            raise _NotFusable
        place = record.given("rows", record.arguments[step.number])
        record.beforehand.append((self.place, place, function))
        return _StandIn(record, place)

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> "_StandIn":
        record = self.record
        place, width = record.given("weight", weight), weight.size(0)
        if weight.shape[1:] != (self.width,) or (bias is not None and bias.shape != (width,)):
            raise _NotFusable
        reads = [self.place, record.add(Step("transpose", width, (place,), height=self.width))]
        reads += [] if bias is None else [record.given("weight", bias)]
        return _StandIn(record, record.add(Step("matmul", width, tuple(reads))))
