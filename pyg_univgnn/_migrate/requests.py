"""Read the size checks in a program that version 0.9 exported.

There, a request began with a *price*: the name of a function and its arguments, which could be
prices in turn. Each becomes a rough footprint that is at most what the call needs. A model's
blocks and products have checks of their own in the program.
"""

from typing import Any

from pyg_univgnn._algebra.contraction import plan_einsum, plan_slicing
from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.footprint import Footprint


def upgrade_request(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the fields of a request in today's format."""
    if len(fields) != 6:
        return fields
    price, itemsize, grad, _, _, copies = fields
    if price[0].startswith("price_"):  # An operator's price was for each of its channels.
        return (), itemsize, grad, copies, _footprint(price).terms
    return _footprint(price).terms, itemsize, grad, copies, ()


def _footprint(price: tuple[Any, ...]) -> Footprint:
    match price:
        case ("price_dense", order, _):
            return Footprint(order, held=1)
        case ("price_einsum", equation, *_):
            order = len(Equation.parse(equation).output)
            return Footprint(order, held=1) + Footprint(_product_order(equation), work=1)
        case ("price_edge_product",):
            return Footprint(2, held=3) + Footprint("edge_triples", work=2)
        case ("with_output", body, order, channels):
            return _footprint(body) + Footprint(order, held=channels)
        case ("model" | "with_features" | "with_states", body, *_):
            return _footprint(body)
        case ("dense_input", channels, layer):
            return _footprint(layer) + Footprint(2, held=channels)
        case ("universal_layer", lifts, *_):
            return sum((Footprint(order, work=width) for _, order, _, width in lifts), Footprint())
        case ("kronecker_layer", lifts, *_):
            return sum((Footprint(order, held=width) for _, order, _, width in lifts), Footprint())
        case ("universal_conv", order, (_, _, width, _), _):
            walks = Footprint(f"{max(order - 1, 1)}-walks", work=20 * width)
            return Footprint(min(order, 2), held=2 * width) + Footprint(order, work=width) + walks
        case ("kronecker_gnn", _, _, blocks, *_):
            return sum(map(_footprint, blocks), Footprint())
        case ("kronecker_block", width, products, *options):
            state_order = max(products[0][0] - 1, 2)
            rows = "edge_triples" if "edges" in options else products[-1][0]
            state = Footprint(state_order, saved=4 * width, scratch=4 * width)
            return state + Footprint(rows, work=products[-1][1])
        case ("kronecker_conv", _, (*_, width), _) | ("ppgn", _, width, *_):
            return Footprint(2, held=3 * width) + Footprint(3, work=width)
        case ("ign", ((*_, width), *_), _):
            return Footprint(2, held=3 * width)
    return Footprint()


def _product_order(equation: str) -> int:
    """Return how many nodes the largest step of an einsum runs over."""
    steps = plan_einsum(equation).steps
    orders = [plan_slicing(step).indices if step.is_product else step.indices for step in steps]
    return max(orders, default=0)
