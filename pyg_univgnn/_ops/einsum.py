"""The steps around an einsum operator, from the caller's rows and back to them.

They check the size limit, widen half precision, pack the rows, and divide a sum into a mean.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.local import as_triangle, spans_graphs
from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._ops.admission import admit, admit_local
from pyg_univgnn._ops.contract import contract
from pyg_univgnn._ops.einsum_guard import einsum_request
from pyg_univgnn._ops.equations import parse
from pyg_univgnn._ops.local import contract_local
from pyg_univgnn._ops.triangles import triangle_sums

_as_triangle, _spans_graphs = constant(as_triangle), constant(spans_graphs)


def einsum_rows(
    equation: str, graphs: Graphs, support: Support | None, operands: Sequence[Tensor], aggr: str
) -> Tensor:
    """Return the einsum of the caller's rows, on all tuples or else on the pairs of ``support``."""
    orders, out_order, summed = parse(equation)
    divides = check_choice("aggr", aggr, ("sum", "mean")) == "mean" and summed > 0
    dtype = reduce(torch.promote_types, [x.dtype for x in operands])
    wide = torch.promote_types(dtype, torch.float32)
    request = einsum_request(equation, graphs, support is not None, operands, dtype, divides)
    *before, after = _powers_of_size(equation, divides)
    terms = zip(operands, orders, before, strict=True)
    if support is not None:
        if divides or _spans_graphs(equation):
            graphs = confirm_one_graph(graphs, support)
        support = admit_local(request, f"einsum({equation!r})", graphs, support)
        inputs = [_divided(graphs, support, x.to(wide), k, power) for x, k, power in terms]
        out = _on_support(equation, graphs, support, inputs)
        return _divided(graphs, support, out, out_order, after).to(dtype)
    graphs = confirm_one_graph(graphs)
    graphs = admit(request, f"einsum({equation!r})", graphs.unmerged() if 0 in orders else graphs)
    inputs = [_divided(graphs, None, graphs.pack(x, k).to(wide), k, power) for x, k, power in terms]
    out = _divided(graphs, None, contract(equation, graphs, inputs), out_order, after)
    return graphs.spread(graphs.unpack(out.to(dtype), out_order), out_order)


@constant
def _powers_of_size(equation: str, divides: bool) -> tuple[tuple[int, int], ...]:
    """Return the ``powers`` of :func:`_divided` for each operand, and last for the result.

    A sum of n^5 terms or more could pass the range of float32 before it is divided. Then each
    summed letter divides the first operand that has it, by a power of two, which is exact.
    """
    (inputs, output), powers = Equation.parse(equation), []
    left = set().union(*inputs) - set(output) if divides else set()  # Still to be divided by.
    count = len(left)
    for letters in inputs if count > 4 else [""] * len(inputs):
        powers.append((len(left & set(letters)), 0))
        left -= set(letters)
    return *powers, (len(left), count)


def _divided(
    graphs: Graphs, support: Support | None, values: Tensor, order: int, powers: tuple[int, int]
) -> Tensor:
    """Return each row over m^a (n / m)^b, where m is the power of 2 nearest its graph's n."""
    if powers == (0, 0):
        return values
    sizes = graphs.graph_size(order) if support is None else graphs.sizes()
    (a, b), n = powers, sizes.clamp(min=1).to(values.dtype).unsqueeze(1)
    terms = n.pow(a) if a == b else (m := n.log2().round().exp2()).pow(a) * (n / m).pow(b)
    if support is not None:
        terms = contract_local(f"->{'ij'[:order]}", graphs, support, [terms])
    return values / terms


def _on_support(equation: str, graphs: Graphs, support: Support, inputs: list[Tensor]) -> Tensor:
    """Return a local einsum. Sums over each node's triangles have an operator of their own."""
    sides = _as_triangle(equation)
    if not sides or any(x.size(1) != inputs[0].size(1) for x in inputs):
        return contract_local(equation, graphs, support, inputs)
    factors = [
        contract_local("ji->ij", graphs, support, [inputs[place]]) if flipped else inputs[place]
        for place, flipped in sides
    ]
    return triangle_sums(*factors, support.pairs, support.nodes, graphs.batch)
