"""What each module needs, as the sum of its operators' prices and of torch's steps between them.

A price is a function of plain values, so that an exported program can check it without the module.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._algebra.equation import CLIQUES, LETTERS, pairs_into_tuples
from pyg_univgnn._algebra.equation import products as products_of
from pyg_univgnn._algebra.plan import max_steps, plan_hidden, plan_linear
from pyg_univgnn._algebra.pricing import Pricer, Usage
from pyg_univgnn._ops.admission import Price, price_of, priced
from pyg_univgnn._ops.bridges import price_edge_product, price_overlaps
from pyg_univgnn._ops.contract import price_contraction
from pyg_univgnn._ops.einsum import price_dense_or_local
from pyg_univgnn._ops.hidden import price_hidden
from pyg_univgnn._ops.maxima import EXTREMES, price_split_maxima
from pyg_univgnn._ops.mix import price_lift, price_output, price_projection
from pyg_univgnn._ops.outer import price_outer
from pyg_univgnn._ops.rowwise import has_kernel
from pyg_univgnn._ops.scatter import price_dense
from pyg_univgnn._ops.walks import price_walks

Map = tuple[int, int, int, int]
"""A linear map's ``in_order``, ``out_order``, ``in_channels`` and ``out_channels``."""

SPARSE_DEGREE = 8
"""This many edges a node fit in the margin of a model's price, so that the sizes alone give it."""


@priced
def with_output(pricer: Pricer, body: Price, order: int, channels: int) -> Usage:
    return price_of(pricer, body) + pricer.output(pricer.census.output_rows(order), channels)


@priced
def linear(pricer: Pricer, shape: Map, aggr: str) -> Usage:
    in_order, out_order, in_channels, out_channels = shape
    plan = plan_linear(Basis(in_order, out_order))
    total = price_lift(pricer, plan, in_channels, out_channels, out_order)
    total += price_output(pricer, plan, out_channels)
    if aggr not in EXTREMES:
        return total
    # A minimum is the maximum of a negated copy. A gradient marks the winners, and spreads.
    whole = pricer.size(in_order, in_channels)
    negated, copy = whole * (aggr == "min"), whole * (out_order >= in_order)
    pooling = replace(pricer, grad=pricer.grad and pricer.input_grad)
    extremes = pooling.step(negated + 2 * copy, negated, 4 * whole)
    return total.beside(0 if pooling.grad else copy) + extremes


@priced
def universal_layer(
    pricer: Pricer, lifts: Sequence[Map], out_order: int, channels: int, act: str, aggr: str
) -> Usage:
    total = Usage()
    for in_order, order, in_channels, width in lifts:
        plan = plan_hidden(in_order, order, out_order)
        lift, project = plan_linear(Basis(in_order, order)), plan_linear(Basis(order, out_order))
        total += price_lift(pricer, lift, in_channels, width, plan.in_rank)
        total += price_hidden(pricer, plan, act, aggr, width)
        total += price_projection(pricer, project, width, channels)
    rows = pricer.census.output_rows(out_order) if len(lifts) > 1 else 0
    return total.beside(pricer.bytes(len(lifts) * rows * channels))


@priced
def kronecker_layer(pricer: Pricer, lifts: Sequence[Map], out_order: int, channels: int) -> Usage:
    total, orders, width = Usage(), tuple(lift[1] for lift in lifts), lifts[0][3]
    for lift in lifts:
        size = pricer.size(lift[1], width)
        total += linear(pricer, lift, "sum") + Usage(held=size, scratch=size)
    total += price_outer(pricer, orders, out_order, width)
    project = plan_linear(Basis(sum(orders), out_order))
    return total + price_projection(pricer, project, width, channels)


@priced
def kronecker_block(
    pricer: Pricer,
    channels: int,
    widths: Sequence[tuple[int, int]],
    act: str,
    drops: bool,
    product: str = "pairs",  # For a program that version 0.5 exported.
    gated: bool = False,
    layer_norms: bool = False,
    fusable: bool = False,
    order: int = 2,
) -> Usage:
    equations = products_of(widths[-1][0], order)
    counts = {k: each.count(",") + 1 for k, each in equations.items()}
    state, nodes = pricer.size(order, channels), pricer.size(1, channels)
    factors = sum(pricer.size(order, counts[k] * width) for k, width in widths)
    products = pricer.size(order, sum(width for _, width in widths))
    # A stock activation keeps its output alone, but others may keep their input too.
    activated = (factors * (not gated) + state + 2 * nodes) * (1 if act else 2)
    activated += (factors + 2 * state) * gated
    # The products before their norm, and the factors before a weight that needs a gradient.
    activated += (products + factors * gated) * layer_norms
    shapes = (2 * channels, channels), *((width, channels) for _, width in widths)
    if fusable and has_kernel(pricer, shapes):
        # Only the arguments are kept, and the factors before a weight.
        activated = factors * (1 + layer_norms) + state
    masks = state + nodes if drops else 0
    saved = state + products + activated + masks + 3 * nodes
    forward = 3 * state + pricer.narrow(2 * state) + masks + 4 * nodes
    total = pricer.step(forward, saved, 2 * state, 2 * pricer.census.rows(order) * channels)
    for k, width in widths:
        own = [width] * counts[k]
        alive = (
            state
            if pricer.grad
            else pricer.narrow((k - order + 1) * state) + pricer.size(order, sum(own))
        )
        if product == "edges" and isinstance(pricer.census, Reach):
            total += price_edge_product(pricer, width).beside(alive)
        else:
            total += price_dense_or_local(pricer, equations[k], own).beside(alive)
    return total


@priced
def universal_conv(
    pricer: Pricer, order: int, widths: tuple[int, int, int, int], act: str
) -> Usage:
    (in_channels, per_edge, width, out_channels), plan = widths, plan_hidden(2, order, 1)
    pieces = pricer.forms(plan.broadcast, plan.in_rank, width)
    total = price_lift(pricer, plan_linear(Basis(2, order)), per_edge, width, plan.in_rank)
    total = total.beside(pricer.size(2, per_edge))
    if in_channels:
        total += price_lift(pricer, plan_linear(Basis(1, order)), in_channels, width, 1)
    # The walks keep the pieces, and have a gradient of them however few the edges.
    total += price_hidden(pricer, plan, act, "mean", width).beside(pieces * pricer.grad)
    total += Usage(held=pieces if pricer.grad and not plan.streamed else 0)
    project = plan_linear(Basis(order, 1))
    total += price_projection(pricer, project, width, out_channels).beside(pieces)
    total = total.beside(pricer.size(1, 3 * (max_steps(order) * width + out_channels)))
    total += price_walks(pricer, plan, width).beside(pieces)
    total += pricer.edges(pricer.num_edges, per_edge)
    return total + pricer.output(pricer.census.rows(1), out_channels)


@priced
def kronecker_conv(
    pricer: Pricer, nodes: tuple[int, int, int], pairs: tuple[int, int, int], act: str
) -> Usage:
    (in_channels, width, out_channels), (per_edge, hop_counts, narrow) = nodes, pairs
    state, edges = pricer.size(2, narrow), pricer.bytes(pricer.num_edges * narrow)
    kept = (2 if act else 3) * state + pricer.size(2, hop_counts) + edges
    total = pricer.step(3 * state + edges, kept, 2 * state, 6 * pricer.census.rows(2) * narrow)
    triangles = price_dense_or_local(pricer, CLIQUES[3], [narrow] * 2)
    total += triangles.beside(state if pricer.grad else 2 * state)
    saved = pricer.size(1, 4 * narrow + width * (1 if act else 2) + 3 * out_channels)
    passing = pricer.size(1, in_channels + 2 * max(width, out_channels))
    work = pricer.census.rows(2) * out_channels + pricer.census.rows(1) * (in_channels + width)
    total += pricer.step(saved + passing, saved, passing + pricer.size(1, in_channels), work)
    total += _gcn_matrix(pricer) + pricer.edges(pricer.num_edges, per_edge)
    return total + pricer.output(pricer.census.rows(1), out_channels)


@priced
def model(
    pricer: Pricer,
    body: Price,
    head: Price,
    out_order: int | None,
    widths: tuple[int, int, int],
    trains_body: bool,
) -> Usage:
    """``out_order`` is None for a row an edge. ``widths``: an edge, its embedding, a row."""
    (per_edge, embedded, out_channels), census = widths, pricer.census
    rows = pricer.num_edges if out_order is None else census.rows(out_order)
    total = price_of(replace(pricer, grad=pricer.grad and trains_body), body)
    total += price_of(pricer, (*head, rows)).released()
    total += pricer.output(census.num_graphs if out_order == 0 else rows, out_channels)
    edges = max(pricer.num_edges - min(census.rows(2), SPARSE_DEGREE * census.rows(1)), 0)
    size = pricer.bytes(edges * embedded)
    return total + pricer.edges(edges, per_edge) + pricer.step(2 * size, size, 2 * size)


@priced
def mlp(pricer: Pricer, widths: Sequence[int], work: int, rows: int) -> Usage:
    """``work`` is for each row."""
    widest, saved = (pricer.bytes(rows * total) for total in (max(widths), sum(widths[:-1])))
    return pricer.step(pricer.bytes(rows * widths[0]) + 2 * widest, saved, 2 * widest, rows * work)


@priced
def link_readout(pricer: Pricer, narrow: int, width: int, directions: int, _: int) -> Usage:
    """Without the queries, which are answered a bounded number at a time."""
    state, nodes = pricer.size(2, narrow), pricer.size(1, directions)
    work, ends = 3 * pricer.census.rows(2) * directions, pricer.size(1, 3 * width + 4 * narrow)
    total = pricer.step(4 * nodes, 6 * nodes, 3 * nodes, work)
    if isinstance(pricer.census, Reach):
        total += pricer.step(6 * state + nodes, 5 * state) + price_overlaps(pricer, narrow)
    return total + Usage(held=ends + 2 * state) + _gcn_matrix(pricer)


@priced
def dense_input(pricer: Pricer, channels: int, first_layer: Price) -> Usage:
    return _on_dense(pricer, channels, lambda inner: price_of(inner, first_layer))


@priced
def kronecker_gnn(
    pricer: Pricer,
    in_channels: int,
    width: int,
    blocks: Sequence[Price],
    hops: int,
    wide: int,
    recomputes: bool = False,  # For a program that version 0.7 exported.
    order: int = 2,
) -> Usage:
    features, work = pricer.size(1, in_channels), 3 * pricer.census.rows(2) * width
    total = pricer.step(2 * features, features, 2 * features, work) + pricer.layout(2)
    each = {block: price_of(pricer, block) for block in set(blocks)}
    if order > 2:
        letters, state = LETTERS[:order], pricer.size(order, width)
        for equation in pairs_into_tuples(order):
            total += price_contraction(pricer, equation, [width]).beside(2 * state)
        total += price_contraction(pricer, f"{letters}->ij", [width]).beside(state)
    if hops:
        counts = pricer.size(2, hops + 1)
        total += pricer.step(counts + pricer.size(2, 2 * width), counts)
    if wide:
        nodes, work = pricer.size(1, wide), pricer.census.rows(2) * (wide + 2 * width)
        saved = 5 * nodes + pricer.size(1, 4 * width)
        layer = pricer.step(saved + pricer.size(2, 3 * width), saved, 3 * nodes, work)
        each = {block: usage.beside(3 * nodes) + layer for block, usage in each.items()}
        total += _gcn_matrix(pricer) + Usage(held=2 * nodes * pricer.grad)
    if recomputes and pricer.grad:
        each = {block: usage.released() for block, usage in each.items()}
        kept = min(len(blocks), len(blocks) // 2 + 2)
        total += Usage(held=kept * (pricer.size(order, width) + pricer.size(1, wide)))
    return sum(map(each.__getitem__, blocks), total)


@priced
def walk_features(pricer: Pricer, steps: int) -> Usage:
    """On dense pairs, the hop counts take as much again. If the edges' weights need a gradient,
    which is rare, each operator checks its own part of that.
    """
    pricer, powers = replace(pricer, grad=False), pricer.size(2, steps + 4)
    turns = (steps - 1).bit_length() * (1 if isinstance(pricer.census, Reach) else 2)
    product = price_dense_or_local(pricer, CLIQUES[3], [max(steps // 2, 1), 1])
    return product.beside(powers).times(turns) + pricer.step(2 * powers) + pricer.layout(2)


@priced
def with_features(pricer: Pricer, body: Price, width: int, pair_dim: int, steps: int) -> Usage:
    encodings = steps * (1 if isinstance(pricer.census, Reach) else 2)
    read, state = pricer.size(2, pair_dim + encodings), pricer.size(2, width)
    total = pricer.step(read + 3 * state, read, 2 * state, pricer.census.rows(2) * 2 * width)
    total += price_of(pricer, body)
    if steps:  # They come first, when nothing else is held yet.
        walks = walk_features(pricer, steps).beside(2 * state + read)
        total += replace(walks, scratch=max(walks.scratch - total.held, 0))
    return total


@priced
def with_states(pricer: Pricer, body: Price, channels: int) -> Usage:
    """Those of all layers, kept to the end."""
    return price_of(pricer, body) + Usage(held=pricer.size(2, channels))


@priced
def jumping(
    pricer: Pricer, head: Price, mode: str, layers: int, channels: int, of_nodes: bool, rows: int
) -> Usage:
    """An LSTM has four gates, two states and two outputs, each as wide as all layers together."""
    entries = (pricer.census.rows(1) if of_nodes else rows) * layers * channels
    size, wide = pricer.bytes(entries), layers * (mode == "lstm")
    joined = pricer.step(
        (2 + (2 if pricer.itemsize == 4 else 5) * wide) * size,
        (1 + (11 if pricer.itemsize == 4 else 8) * wide) * size,
        (1 + 7 * wide) * size,
        entries,
    )
    return joined + price_of(pricer, (*head, rows))


@priced
def ign(pricer: Pricer, layers: Sequence[Map], reads_maxima: bool) -> Usage:
    width = layers[-1][3]
    state = pricer.narrow(pricer.size(2, width))
    relu = pricer.step(2 * state, state, 2 * state)
    total = _on_dense(pricer, layers[0][2], lambda inner: linear(inner, layers[0], "mean")) + relu
    each = {layer: linear(pricer, layer, "mean") + relu for layer in set(layers[1:])}
    total = sum((each[layer].beside(0 if pricer.grad else state) for layer in layers[1:]), total)
    total += Usage(work=pricer.census.rows(2) * width)
    return total + price_split_maxima(pricer, width) if reads_maxima else total


@priced
def ppgn(pricer: Pricer, in_channels: int, width: int, depth: int, reads_maxima: bool) -> Usage:
    state, pairs = pricer.narrow(pricer.size(2, width)), pricer.census.rows(2)
    product = price_contraction(pricer, CLIQUES[3], [width, width])
    maxima = price_split_maxima(pricer, width) if reads_maxima else Usage()

    def block(channels: int) -> Usage:
        joined = pricer.narrow(pricer.size(2, channels + width))
        dense = pricer.step(
            4 * state + joined, 5 * state + joined, state + joined, 4 * pairs * width
        )
        return dense + product.beside(joined if pricer.grad else 2 * state) + maxima

    first = _on_dense(pricer, in_channels, lambda _: block(in_channels))
    first += Usage(work=2 * pairs * in_channels)
    if depth == 1:
        return first
    return first + block(width).beside(0 if pricer.grad else state).times(depth - 1)


@priced
def ppgn_heads(
    pricer: Pricer, depth: int, widths: tuple[int, int], copies: bool, rows: int
) -> Usage:
    read, out = (pricer.bytes(rows * width) for width in widths)
    sums = Usage(held=(depth - 1) * out, scratch=min(depth, 3) * out)
    return pricer.step(2 * read, depth * read * copies, 2 * read, depth * rows * sum(widths)) + sums


def _on_dense(pricer: Pricer, channels: int, first_layer: Callable[[Pricer], Usage]) -> Usage:
    """Building the dense input, and then the layer that reads it."""
    alive = 0 if pricer.grad else pricer.size(2, channels)
    reading = first_layer(replace(pricer, holds_input=True)).beside(alive)
    return replace(price_dense(pricer, 2, True, channels), work=0) + reading


def _gcn_matrix(pricer: Pricer) -> Usage:
    return Usage(held=pricer.size(2, 1) + pricer.size(1, 4))
