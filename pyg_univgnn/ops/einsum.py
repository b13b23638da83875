"""From the caller's rows to :func:`contract` and back: channels, precision, means and the limit."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn.algebra.equation import Equation
from pyg_univgnn.algebra.options import check_choice
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.data.arguments import common_width
from pyg_univgnn.data.graphs import Graphs
from pyg_univgnn.data.tracing import constant
from pyg_univgnn.ops.admission import Request, admit, priced
from pyg_univgnn.ops.contract import contract, price_contraction


def einsum_rows(equation: str, graphs: Graphs, operands: Sequence[Tensor], aggr: str) -> Tensor:
    check_choice("aggr", aggr, ("sum", "mean"))
    _, orders, out_order, summed = parse(equation)
    channels = common_width([each.size(1) for each in operands])
    dtype = reduce(torch.promote_types, [each.dtype for each in operands])
    grad = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    divides = aggr == "mean" and summed > 0
    request = Request(("price_einsum", equation, divides), dtype.itemsize, grad, channels=channels)
    graphs = admit(request, f"einsum({equation!r})", graphs.unmerged() if 0 in orders else graphs)

    wide = torch.promote_types(dtype, torch.float32)
    packed = [graphs.pack(each, k).to(wide) for each, k in zip(operands, orders, strict=True)]
    packed = [each if each.size(1) == channels else each.expand(-1, channels) for each in packed]
    out = contract(equation, graphs, packed)
    if divides:
        out = out / graphs.graph_size(out_order).clamp(min=1).to(wide).pow(summed).unsqueeze(1)
    return graphs.spread(graphs.unpack(out.to(dtype), out_order), out_order)


@constant
def parse(equation: str) -> tuple[str, tuple[int, ...], int, int]:
    """The equation in full, the operands' orders, the output's, and the summed letters."""
    parsed = Equation.parse(equation)
    return str(parsed), tuple(map(len, parsed.inputs)), len(parsed.output), parsed.num_summed


@priced
def price_einsum(pricer: Pricer, equation: str, divides: bool, channels: int) -> Usage:
    _, orders, out_order, _ = parse(equation)
    packed = sum(pricer.size(order, channels) for order in orders if order < 2)
    copied = divides or out_order < 2 or pricer.itemsize < 4
    out = pricer.bytes(pricer.census.output_rows(out_order) * channels)
    total = price_contraction(pricer, equation, channels).beside(packed + out * copied)
    return total + pricer.layout(out_order * divides)
