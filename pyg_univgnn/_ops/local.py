"""An einsum on local pairs. Its gradients are such einsums too."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.local import plan_local
from pyg_univgnn._batch.arguments import id_bound
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels import choose
from pyg_univgnn._kernels.reference import local_rows
from pyg_univgnn._ops.equations import define_einsum, parse, width_of


def contract_local(
    equation: str, graphs: Graphs, support: Support, operands: Sequence[Tensor]
) -> Tensor:
    """On the caller's rows, of one dtype, with equally many channels or one."""
    order, count = parse(equation)[1], graphs.batch_size
    tables = support.pairs, support.nodes, graphs.batch
    return contract_tables(equation, tables, support.num_rows(order) if order else count, operands)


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
