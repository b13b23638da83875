"""From the caller's rows to an einsum and back: channels, precision, means and the limit."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn.algebra.contraction import Axes
from pyg_univgnn.algebra.cost import Reach
from pyg_univgnn.algebra.local import as_triangle, spans_graphs
from pyg_univgnn.algebra.options import check_choice
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.data.arguments import common_width
from pyg_univgnn.data.graphs import Graphs
from pyg_univgnn.data.reading import warn_if_collated
from pyg_univgnn.data.support import Support
from pyg_univgnn.data.tracing import constant
from pyg_univgnn.ops.admission import Request, admit, admit_local, priced
from pyg_univgnn.ops.contract import contract, price_contraction
from pyg_univgnn.ops.equations import parse, price_with_gradients
from pyg_univgnn.ops.local import contract_local, price_local_run
from pyg_univgnn.ops.triangles import triangle_sums

_as_triangle, _spans_graphs = constant(as_triangle), constant(spans_graphs)


def einsum_rows(
    equation: str, graphs: Graphs, support: Support | None, operands: Sequence[Tensor], aggr: str
) -> Tensor:
    orders, out_order, summed = parse(equation)
    divides = check_choice("aggr", aggr, ("sum", "mean")) == "mean" and summed > 0
    dtype = reduce(torch.promote_types, [each.dtype for each in operands])
    # A mean's sum of n^5 terms or more could pass the range of float32.
    wide = torch.promote_types(dtype, torch.float64 if divides and summed > 4 else torch.float32)
    narrow = tuple(place for place, each in enumerate(operands) if each.size(1) == 1)
    frozen = tuple(place for place, each in enumerate(operands) if not each.requires_grad)
    request = Request(
        ("price_einsum", equation, divides, narrow, frozen),
        (wide if wide == torch.float64 else dtype).itemsize,
        grad=torch.is_grad_enabled() and len(frozen) < len(operands),
        channels=common_width([each.size(1) for each in operands]),
    )
    if support is not None:
        warn_if_collated(support.lacks_batch and (divides or _spans_graphs(equation)))
        support = admit_local(request, f"einsum({equation!r})", graphs, support)
        out = _on_support(equation, graphs, support, [each.to(wide) for each in operands])
        if divides:
            terms = graphs.sizes().clamp(min=1).to(wide).pow(summed).unsqueeze(1)
            out = out / contract_local(f"->{'ij'[:out_order]}", graphs, support, [terms])
        return out.to(dtype)
    graphs = admit(request, f"einsum({equation!r})", graphs.unmerged() if 0 in orders else graphs)
    packed = [graphs.pack(each, k).to(wide) for each, k in zip(operands, orders, strict=True)]
    out = contract(equation, graphs, packed)
    if divides:
        out = out / graphs.graph_size(out_order).clamp(min=1).to(wide).pow(summed).unsqueeze(1)
    return graphs.spread(graphs.unpack(out.to(dtype), out_order), out_order)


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
    packed = sum(pricer.size(k, width) for k, width in zip(orders, widths, strict=True) if k < 2)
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
