"""An einsum on local pairs. Its gradients are such einsums too."""

from collections.abc import Sequence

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
    """Return the einsum of the caller's rows of one dtype, with equally many channels or one."""
    order, count = parse(equation)[1], graphs.batch_size
    tables = support.pairs, support.nodes, graphs.batch
    return contract_tables(equation, tables, support.num_rows(order) if order else count, operands)


def _run(
    equation: str, pairs: Tensor, nodes: Tensor, batch: Tensor, num_rows: int, *slots: Tensor | None
) -> Tensor:
    support, (orders, out_order, _) = Support(pairs, nodes), parse(equation)
    values = [x for x in slots if x is not None]  # The operands, and then each step's result.
    for x, order in zip(values, orders, strict=True):
        if order:
            support.check_rows(x, order)
    # The number of graphs is that of the rows of any tensor of order 0. If there is none, sums over
    # whole graphs are only broadcast again, and the highest id in batch gives enough rows.
    known = [len(x) for x, order in zip(values, orders, strict=True) if not order]
    graphs = num_rows if not out_order else known[0] if known else None
    for step in plan_local(equation):
        operands = [values[term.source] for term in step.terms]
        if len(step.letters) > 2:
            kernel, width = choose("local_product", operands[0], step), width_of(operands)
            values.append(kernel.run(step, support, [x.expand(-1, width) for x in operands]))
            continue
        if graphs is None and not step.output:
            graphs = id_bound(batch)
        values.append(local_rows.contract(step, support, batch, graphs or 0, operands))
    if len(step.output) < out_order:
        return local_rows.write_diagonal(support, values[-1])
    return values[-1].clone() if values[-1] is values[0] else values[-1]


contract_tables = define_einsum("contract_local", ("pairs", "nodes", "batch"), _run)
