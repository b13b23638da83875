"""An einsum within each graph and channel. Its gradients are einsums of the same tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from pyg_univgnn.algebra.contraction import plan_einsum, plan_slicing
from pyg_univgnn.algebra.equation import Equation
from pyg_univgnn.algebra.partitions import num_blocks
from pyg_univgnn.algebra.pricing import Pricer, Tables, Usage
from pyg_univgnn.backends import choose
from pyg_univgnn.backends.reference import rows
from pyg_univgnn.data.layout import Layout
from pyg_univgnn.data.packing import Packing
from pyg_univgnn.data.tracing import constant, is_traced
from pyg_univgnn.ops.library import define

MAX_TRACED_OPERANDS = 32
"""The schema has a place for each, since it may have no list. Eager code has no such limit."""


def contract(equation: str, packing: Packing, operands: Sequence[Tensor]) -> Tensor:
    """On packed rows of one dtype, with equally many channels or one."""
    if len(operands) > MAX_TRACED_OPERANDS and is_traced():
        raise ValueError(f"a traced einsum takes {MAX_TRACED_OPERANDS} operands; split it up")
    return _contract(equation, packing.key, packing.num_rows(parse(equation)[1]), *operands)


@constant
def parse(equation: str) -> tuple[tuple[int, ...], int, int]:
    """The operands' orders, the output's, and the number of summed letters."""
    parsed = Equation.parse(equation)
    return tuple(map(len, parsed.inputs)), len(parsed.output), parsed.num_summed


def price_contraction(
    pricer: Pricer, equation: str, widths: Sequence[int], frozen: Sequence[int] = ()
) -> Usage:
    """The result and the scratch memory, but not the operands. ``frozen`` ones have no gradient."""
    (orders, out_order, _), channels = parse(equation), max(widths)
    forward, backward = _price_run(pricer, equation, widths), Usage()
    trained = [place for place in range(len(orders)) if pricer.grad and place not in frozen]
    for place in trained:
        others = channels, *widths[:place], *widths[place + 1 :]
        backward += _price_run(pricer, _turned(equation, place), others)
    entries = sum(pricer.census.rows(k) * width for k, width in zip(orders, widths, strict=True))
    widened, out = pricer.bytes(entries) * (pricer.itemsize < 4), pricer.size(out_order, channels)
    grads = sum(pricer.size(orders[place], channels) for place in trained)
    work = forward.work + entries + channels * pricer.census.rows(out_order)
    step = pricer.step(
        widened + out + forward.scratch, widened, grads + out + backward.scratch, work
    )
    return step + Usage(tables=forward.tables + backward.tables)


def _run(equation: str, sizes: Tensor, count: int, *given: Any) -> Tensor:
    plan, layout = plan_einsum(equation), Layout.of(sizes, given[0].device)
    values = [each for each in given if each is not None]
    for each, order in zip(values, parse(equation)[0], strict=True):
        layout.check_rows(each, order)
    for step in plan.steps:
        operands = [values[each.source] for each in step.operands]
        if step.is_product:
            kernel, width = choose("product", operands[0], step, layout.census), _width(operands)
            values.append(kernel.run(step, layout, [each.expand(-1, width) for each in operands]))
        else:
            values.append(rows.contract(step, layout, operands))
    out = rows.expand(layout, values[plan.result.source], plan.result.axes, plan.pattern)
    return out.clone() if out is given[0] else out


def _width(operands: Sequence[Tensor | None]) -> int:
    return next((x.size(1) for x in operands if x is not None and x.size(1) != 1), 1)


def _price_run(pricer: Pricer, equation: str, given: Sequence[int]) -> Usage:
    """Its scratch memory is all but the output."""
    plan, census, widths = plan_einsum(equation), pricer.census, list(given)
    blocks, order = num_blocks(plan.pattern), len(plan.pattern)
    gathers, results, total = [(plan.result.axes, blocks), (plan.pattern, blocks)], 0, Usage()
    for step in plan.steps:
        own, indices = [widths[each.source] for each in step.operands], step.indices
        widths.append(width := max(own))
        if step.is_product:
            scratch = choose("product", pricer, step, census).price(pricer, step, width)
            indices = plan_slicing(step).indices
        else:
            gathers += [(each.axes, indices) for each in step.operands]
            moved = sum(each.axes != tuple(range(indices)) for each in step.operands)
            formed = (moved + len(own) - 1) * width if rows.weighting(step, own) is None else 1
            scratch = pricer.size(indices, formed)
            total += pricer.layout(indices)
        total += Usage(0, results + scratch, width * census.rows(indices))
        results += pricer.size(step.rank, width)
    for axes, rank in gathers:
        if axes != tuple(range(rank)):
            total += Usage(scratch=results, tables=(Tables(axes, rank, 1),)) + pricer.layout(rank)
    return total.beside(pricer.size(blocks, max(widths)) if blocks < order else 0)


@cache
def _turned(equation: str, place: int) -> str:
    return str(Equation.parse(equation).gradient(place))


def _keep(out: Tensor, equation: str, sizes: Tensor, count: int, *given: Any) -> Any:
    operands = [each for each in given if each is not None]
    shapes = [each.shape for each in operands]
    return [sizes, *(operands if len(operands) > 1 else ())], [equation, shapes]


def _gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> list[Tensor | None]:
    sizes, *operands, equation, shapes = kept

    def gradient(place: int) -> Tensor:
        (count, width), others = shapes[place], operands[:place] + operands[place + 1 :]
        grad = _contract(_turned(equation, place), sizes, count, grads[0], *others)
        return grad.sum(1, keepdim=True) if width == 1 != grad.size(1) else grad

    return [None] * 3 + [gradient(t) if needs[3 + t] else None for t in range(len(shapes))]


_contract = define(
    f"contract(str equation, Tensor sizes, SymInt rows, Tensor x0, "
    f"{', '.join(f'Tensor? x{t}=None' for t in range(1, MAX_TRACED_OPERANDS))}) -> Tensor",
    _run,
    lambda equation, sizes, count, *given: given[0].new_empty(count, _width(given)),
    _gradient,
    _keep,
)
