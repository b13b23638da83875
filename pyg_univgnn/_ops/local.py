"""An einsum on local pairs. Its gradients are such einsums too."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.local import as_triangle, plan_local
from pyg_univgnn._algebra.pricing import INDEX_BYTES, Pricer, Usage
from pyg_univgnn._batch.arguments import id_bound
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels import choose, faster
from pyg_univgnn._kernels.reference import local_rows
from pyg_univgnn._ops.equations import define_einsum, parse, width_of


def contract_local(
    equation: str, graphs: Graphs, support: Support, operands: Sequence[Tensor]
) -> Tensor:
    """On the caller's rows, of one dtype, with equally many channels or one."""
    order, count = parse(equation)[1], graphs.batch_size
    tables = support.pairs, support.nodes, graphs.batch
    return contract_tables(equation, tables, support.num_rows(order) if order else count, operands)


def price_local_run(pricer: Pricer, equation: str, given: Sequence[int]) -> Usage:
    """Its scratch memory is all but the output."""
    widths, results, kernel, total = list(given), 0, 0, pricer.layout(2)
    for step in plan_local(equation):
        own, order = [widths[each.source] for each in step.terms], len(step.letters)
        widths.append(width := max(own))
        if order > 2:
            usage = choose("local_product", pricer, step).price(pricer, step, width)
            kernel = usage.scratch
        elif local_rows.weighting(step, own) is not None:
            usage = Usage(0, pricer.size(2, 1), pricer.census.rows(2) * width)
        else:
            moved = sum(each.letters != step.letters for each in step.terms)
            summed, rows = len(step.output) < order, pricer.census.rows(order)
            formed = min(moved + len(own) - 1, 3) - (not summed) if own[1:] else 0
            scratch = pricer.size(order, formed * width + 2 * width * (not step.output))
            usage = Usage(0, scratch + INDEX_BYTES * rows * summed, rows * width)
        total += usage.beside(results)
        results += pricer.size(len(step.output), width)
    sides = () if pricer.grad or len(set(given)) > 1 else as_triangle(equation)
    if sides and faster("triangles", pricer):
        # One loop then sums the triangles. It stores no product, but copies transposed factors.
        copies = pricer.size(2, width) * sum(flipped for _, flipped in sides)
        return Usage(0, kernel + copies + pricer.size(1, width), total.work, total.tables)
    return total


def _run(
    equation: str, pairs: Tensor, nodes: Tensor, batch: Tensor, count: int, *given: Any
) -> Any:
    support, (orders, out_order, _) = Support(pairs, nodes), parse(equation)
    values = [each for each in given if each is not None]
    for each, order in zip(values, orders, strict=True):
        if order:
            support.check_rows(each, order)
    # Sums over whole graphs that are only broadcast again need no row for the last empty ones.
    known = [len(each) for each, order in zip(values, orders, strict=True) if not order]
    graphs = count if not out_order else known[0] if known else None
    for step in plan_local(equation):
        operands = [values[each.source] for each in step.terms]
        if len(step.letters) > 2:
            kernel, width = choose("local_product", operands[0], step), width_of(operands)
            values.append(kernel.run(step, support, [each.expand(-1, width) for each in operands]))
            continue
        if graphs is None and not step.output:
            graphs = id_bound(batch)
        values.append(local_rows.contract(step, support, batch, graphs or 0, operands))
    if len(step.output) < out_order:
        return local_rows.write_diagonal(support, values[-1])
    return values[-1].clone() if values[-1] is given[0] else values[-1]


contract_tables = define_einsum("contract_local", ("pairs", "nodes", "batch"), _run)
