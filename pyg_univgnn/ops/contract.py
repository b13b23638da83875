"""An einsum within each graph and channel. Its gradients are einsums of the same tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from pyg_univgnn.algebra.contraction import plan_einsum, plan_slicing, split_off_pair
from pyg_univgnn.algebra.equation import Equation
from pyg_univgnn.algebra.partitions import num_blocks
from pyg_univgnn.algebra.pricing import Pricer, Tables, Usage
from pyg_univgnn.backends import choose
from pyg_univgnn.backends.reference import rows
from pyg_univgnn.data.layout import Layout
from pyg_univgnn.data.packing import Packing
from pyg_univgnn.data.tracing import constant
from pyg_univgnn.ops.library import define

MAX_OPERANDS = 9
"""In one call of the operator: enough for the sides of a 5-clique."""


def contract(equation: str, packing: Packing, operands: Sequence[Tensor]) -> Tensor:
    """On packed rows of one width and dtype, with an explicit output."""
    if len(operands) > MAX_OPERANDS:
        pair, first, rest = _split(equation)
        joined = contract(first, packing, [operands[place] for place in pair])
        others = [each for place, each in enumerate(operands) if place not in pair]
        return contract(rest, packing, [joined, *others])
    return _call(equation, packing.key, packing.num_rows(len(equation.split(">")[1])), operands)


def price_contraction(pricer: Pricer, equation: str, channels: int) -> Usage:
    """The result and the scratch memory, but not the operands."""
    parsed = Equation.parse(equation)
    if len(parsed.inputs) > MAX_OPERANDS:
        _, first, rest = _split(equation)
        joined = Usage(held=pricer.size(len(first.split(">")[1]), channels))
        return sum((price_contraction(pricer, each, channels) for each in (first, rest)), joined)
    forward = _price_run(pricer, equation, channels)
    places = range(len(parsed.inputs) if pricer.grad else 0)
    backward = sum((_price_run(pricer, _turned(equation, t), channels) for t in places), Usage())
    entries = channels * sum(pricer.census.rows(len(each)) for each in parsed.inputs)
    operands, out = pricer.bytes(entries), pricer.size(len(parsed.output), channels)
    widened = operands if pricer.itemsize < 4 else 0
    work = forward.work + entries + channels * pricer.census.rows(len(parsed.output))
    step = pricer.step(
        widened + out + forward.scratch, widened, operands + out + backward.scratch, work
    )
    return step + Usage(tables=forward.tables + backward.tables)


def _call(equation: str, sizes: Tensor, count: int, operands: Sequence[Tensor]) -> Tensor:
    return _contract(*operands, *[None] * (MAX_OPERANDS - len(operands)), sizes, count, equation)


@constant
def _split(equation: str) -> tuple[tuple[int, int], str, str]:
    pair, first, rest = split_off_pair(Equation.parse(equation))
    return pair, str(first), str(rest)


def _run(*args: Any) -> Tensor:
    *given, sizes, _, equation = args
    plan, layout = plan_einsum(equation), Layout.of(sizes, given[0].device)
    values = [each for each in given if each is not None]
    for step in plan.steps:
        operands = [values[each.source] for each in step.operands]
        if step.is_product:
            kernel = choose("product", operands[0], step, layout.census)
            values.append(kernel.run(step, layout, operands))
        else:
            values.append(rows.contract(step, layout, operands))
    out = rows.expand(layout, values[plan.result.source], plan.result.axes, plan.pattern)
    return out.clone() if out is given[0] else out


def _price_run(pricer: Pricer, equation: str, channels: int) -> Usage:
    """Its scratch memory is all but the output."""
    plan, census = plan_einsum(equation), pricer.census
    blocks, order = num_blocks(plan.pattern), len(plan.pattern)
    gathers, results, total = [(plan.result.axes, blocks), (plan.pattern, blocks)], 0, Usage()
    for step in plan.steps:
        if step.is_product:
            scratch = choose("product", pricer, step, census).price(pricer, step, channels)
            total += Usage(0, results + scratch, channels * census.rows(plan_slicing(step).indices))
        else:
            gathers += (own := [(each.axes, step.indices) for each in step.operands])
            copies = sum(axes != tuple(range(k)) for axes, k in own) + len(own) - 1
            scratch = copies * pricer.size(step.indices, channels)
            total += Usage(0, results + scratch, channels * census.rows(step.indices))
            total += pricer.layout(step.indices)
        results += pricer.size(step.rank, channels)
    for axes, rank in gathers:
        if axes != tuple(range(rank)):
            total += Usage(scratch=results, tables=(Tables(axes, rank, 1),)) + pricer.layout(rank)
    return total.beside(pricer.size(blocks, channels) if blocks < order else 0)


@cache
def _turned(equation: str, place: int) -> str:
    return str(Equation.parse(equation).gradient(place))


def _keep(out: Tensor, *args: Any) -> tuple[Any, ...]:
    *given, sizes, _, equation = args
    operands = [each for each in given if each is not None]
    counts = [each.size(0) for each in operands]
    return [sizes, *(operands if len(operands) > 1 else ())], [equation, counts]


def _gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> list[Tensor | None]:
    sizes, *operands, equation, counts = kept

    def gradient(place: int) -> Tensor:
        others = [each for other, each in enumerate(operands) if other != place]
        return _call(_turned(equation, place), sizes, counts[place], [grads[0], *others])

    return [gradient(place) if needs[place] else None for place in range(len(counts))]


_contract = define(
    f"contract(Tensor x0, {''.join(f'Tensor? x{t}, ' for t in range(1, MAX_OPERANDS))}"
    f"Tensor sizes, SymInt rows, str equation) -> Tensor",
    _run,
    lambda first, *others: first.new_empty(others[-2], first.size(1)),
    _gradient,
    _keep,
)
