"""From the caller's rows to an einsum and back: channels, precision, means and the limit."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Axes
from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.local import as_triangle, spans_graphs
from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._algebra.pricing import Pricer, Usage
from pyg_univgnn._batch.arguments import common_width
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._ops.admission import Request, admit, admit_local, priced
from pyg_univgnn._ops.contract import contract, price_contraction
from pyg_univgnn._ops.equations import parse, price_with_gradients
from pyg_univgnn._ops.local import contract_local, price_local_run
from pyg_univgnn._ops.triangles import triangle_sums

_as_triangle, _spans_graphs = constant(as_triangle), constant(spans_graphs)


def einsum_rows(
    equation: str, graphs: Graphs, support: Support | None, operands: Sequence[Tensor], aggr: str
) -> Tensor:
    orders, out_order, summed = parse(equation)
    divides = check_choice("aggr", aggr, ("sum", "mean")) == "mean" and summed > 0
    dtype = reduce(torch.promote_types, [each.dtype for each in operands])
    wide = torch.promote_types(dtype, torch.float32)
    narrow = tuple(place for place, each in enumerate(operands) if each.size(1) == 1)
    frozen = tuple(place for place, each in enumerate(operands) if not each.requires_grad)
    request = Request(
        ("price_einsum", equation, divides, narrow, frozen),
        dtype.itemsize,
        grad=torch.is_grad_enabled() and len(frozen) < len(operands),
        channels=common_width([each.size(1) for each in operands]),
    )
    *before, after = _powers_of_size(equation, divides)
    terms = zip(operands, orders, before, strict=True)
    if support is not None:
        if divides or _spans_graphs(equation):
            graphs = confirm_one_graph(graphs, support)
        support = admit_local(request, f"einsum({equation!r})", graphs, support)
        given = [_divided(graphs, support, x.to(wide), k, power) for x, k, power in terms]
        out = _on_support(equation, graphs, support, given)
        return _divided(graphs, support, out, out_order, after).to(dtype)
    graphs = confirm_one_graph(graphs)
    graphs = admit(request, f"einsum({equation!r})", graphs.unmerged() if 0 in orders else graphs)
    given = [_divided(graphs, None, graphs.pack(x, k).to(wide), k, power) for x, k, power in terms]
    out = _divided(graphs, None, contract(equation, graphs, given), out_order, after)
    return graphs.spread(graphs.unpack(out.to(dtype), out_order), out_order)


@constant
def _powers_of_size(equation: str, divides: bool) -> tuple[tuple[int, int], ...]:
    """What divides each operand, and last the result: see :func:`_divided`.

    A sum of n^5 terms or more could pass the range of float32 before it is divided. Then each
    summed letter divides the first operand that has it, by a power of two, which is exact.
    """
    (inputs, output), powers = Equation.parse(equation), []
    count = len(left := set().union(*inputs) - set(output) if divides else set())
    for letters in inputs if count > 4 else [""] * len(inputs):
        powers.append((len(left & set(letters)), 0))
        left -= set(letters)
    return *powers, (len(left), count)


def _divided(
    graphs: Graphs, support: Support | None, values: Tensor, order: int, powers: tuple[int, int]
) -> Tensor:
    """Each row over m^a (n / m)^b, where m is the power of two nearest to its graph's size n."""
    if powers == (0, 0):
        return values
    sizes = graphs.graph_size(order) if support is None else graphs.sizes()
    (a, b), n = powers, sizes.clamp(min=1).to(values.dtype).unsqueeze(1)
    terms = n.pow(a) if a == b else (m := n.log2().round().exp2()).pow(a) * (n / m).pow(b)
    if support is not None:
        terms = contract_local(f"->{'ij'[:order]}", graphs, support, [terms])
    return values / terms


def _on_support(equation: str, graphs: Graphs, support: Support, given: list[Tensor]) -> Tensor:
    sides = _as_triangle(equation)
    if not sides or any(each.size(1) != given[0].size(1) for each in given):
        return contract_local(equation, graphs, support, given)
    factors = [
        contract_local("ji->ij", graphs, support, [given[place]]) if flipped else given[place]
        for place, flipped in sides
    ]
    return triangle_sums(*factors, support.pairs, support.nodes, graphs.batch)


@priced
def price_einsum(
    pricer: Pricer, equation: str, divides: bool, narrow: Axes, frozen: Axes, channels: int
) -> Usage:
    orders, out_order, _ = parse(equation)
    widths = [1 if place in narrow else channels for place in range(len(orders))]
    shapes = zip(orders, widths, _powers_of_size(equation, divides), strict=False)
    packed = sum(pricer.size(k, width) for k, width, power in shapes if k < 2 or any(power))
    copied = divides or out_order < 2 or pricer.itemsize < 4
    out = pricer.bytes(pricer.census.output_rows(out_order) * channels)
    total = price_dense_or_local(pricer, equation, widths, frozen).beside(packed + out * copied)
    return total + pricer.layout(out_order * divides)


def price_dense_or_local(
    pricer: Pricer, equation: str, widths: Sequence[int], frozen: Sequence[int] = ()
) -> Usage:
    if isinstance(pricer.census, Reach):
        return price_with_gradients(price_local_run, pricer, equation, widths, frozen)
    return price_contraction(pricer, equation, widths, frozen)
