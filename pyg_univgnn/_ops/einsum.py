"""From the caller's rows to an einsum and back: channels, precision, means and the limit."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Axes, plan_einsum, plan_slicing
from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.local import as_triangle, plan_local, spans_graphs
from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._batch.arguments import common_width
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._ops.admission import Request, admit, admit_local, planned
from pyg_univgnn._ops.contract import contract
from pyg_univgnn._ops.equations import parse
from pyg_univgnn._ops.local import contract_local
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
    trained = tuple(place for place, each in enumerate(operands) if each.requires_grad)
    case = equation, support is not None, narrow, trained
    once, per_channel = _footprint(*case, False), _footprint(*case, True)
    channels = common_width([each.size(1) for each in operands])
    grad = torch.is_grad_enabled() and bool(trained)
    request = Request(once, dtype.itemsize, grad, per_channel=per_channel, channels=channels)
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


@planned
def _footprint(
    equation: str, is_local: bool, narrow: Axes, trained: Axes, per_channel: bool
) -> Footprint:
    """Return what each channel of an einsum needs, or else what it needs whatever its width.

    ``narrow`` has the places of the operands of one channel, and ``trained`` of those that need a
    gradient.
    """
    orders, out_order, _ = parse(equation)
    is_wide = [place not in narrow for place in range(len(orders))]
    totals = {False: Footprint(), True: Footprint(out_order, held=1, saved=1, work=1)}
    for place in trained:
        totals[is_wide[place]] += Footprint(orders[place], saved=1)
    ranks = list(orders)
    for sources, letters, rank in _steps(equation, is_local):
        is_wide.append(any(is_wide[source] for source in sources))
        totals[is_wide[-1]] += Footprint(letters, work=1) + Footprint(
            rank, scratch=int(rank != out_order)
        )
        for source in (
            sources if len(sources) > 1 and letters <= max(orders) else ()
        ):  # A step may copy its operands.
            totals[is_wide[source]] += Footprint(ranks[source], scratch=1)
        ranks.append(rank)
    return totals[per_channel]


def _steps(equation: str, is_local: bool) -> Iterator[tuple[list[int], int, int]]:
    """Yield each step's sources, how many nodes it runs over, and the order of its result."""
    if is_local:
        for local in plan_local(equation):
            yield [term.source for term in local.terms], len(local.letters), len(local.output)
        return
    for step in plan_einsum(equation).steps:
        letters = plan_slicing(step).indices if step.is_product else step.indices
        yield [operand.source for operand in step.operands], letters, step.rank
