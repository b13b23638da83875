"""Colour refinement by the products of a model, with hashes in place of its weights.

A colour is 64 bits. The products sum small integers in float64, which is exact, so equal colours
stay equal. Different ones collide with a chance of about 2⁻⁶⁴.
"""

from collections.abc import Callable
from itertools import permutations
from math import ceil, log2
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Data

from pyg_univgnn._algebra.equation import LETTERS, Equation, products
from pyg_univgnn.functional.products import einsum
from pyg_univgnn.tensor import GraphTensor

Colours = NDArray[np.uint64]


def by_messages(graph: Data) -> int:
    """Return a hash of all that message passing along the edges can see."""
    x, index, attr, weight = _arguments(graph)
    nodes = len(_pairs(graph, hops=1).batch)
    sources, targets = index.numpy()
    edges = _hash(torch.cat([weight, attr], dim=1))

    def refine(colours: Colours) -> Colours:
        received = np.zeros_like(colours)
        np.add.at(received, targets, _join(colours[sources], edges))
        return _join(colours, received)

    return _stable(_hash(x if x.numel() else x.new_zeros(nodes, 0)), refine)


def by_products(
    graph: Data, order: int, state_order: int, hops: int | None, max_degree: int | None
) -> int:
    """Return a hash of all that a ``KroneckerGNN`` with these options can see."""
    equations, pairs = products(order, state_order).values(), _pairs(graph, hops, max_degree)
    ones = pairs.apply(lambda rows: rows.new_ones(len(rows), 1))
    longest_row = int(einsum("ij->i", ones).values.numpy().max(initial=0))
    # Beside its features, a dense model sees whether a pair is diagonal, and a local one its hops.
    diagonal = einsum("i->ii", einsum("ii->i", ones)).values
    position = diagonal if hops is None else pairs.support()[1].unsqueeze(1)
    pairs, parts = pairs.with_values(torch.cat([pairs.values, position], dim=1)), []
    # A tuple's first colour joins those of all the pairs in it.
    for ends in map("".join, permutations(LETTERS[:state_order], 2)):
        state = einsum(f"{ends}->{LETTERS[:state_order]}", pairs)
        parts.append(_hash(state.values))

    def refine(colours: Colours) -> Colours:
        results = (_product(equation, state, colours, longest_row) for equation in equations)
        return _join(colours, *results)

    return _stable(_join(*parts), refine)


def has_blank_edge(graph: Data) -> bool:
    """Whether some edge's features add up to zero. Only a local model sees such an edge."""
    return not _pairs(graph, hops=1).at(_arguments(graph)[1]).any(1).all()


def _arguments(graph: Data) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return ``x``, ``edge_index``, ``edge_attr`` and ``edge_weight``, as matrices on the host."""
    index = graph.edge_index if graph.edge_index is not None else torch.empty(2, 0).long()
    edges = index.size(-1)
    defaults = {"x": (graph.num_nodes or 0, 0), "edge_attr": (edges, 0), "edge_weight": (edges, 1)}
    features = (graph.get(name, torch.ones(shape)) for name, shape in defaults.items())
    x, attr, weight = (
        (rows.unsqueeze(1) if rows.dim() == 1 else rows).detach().cpu().double()
        for rows in features
    )
    return x, index.cpu(), attr, weight


def _pairs(graph: Data, hops: int | None, max_degree: int | None = None) -> GraphTensor:
    x, index, attr, weight = _arguments(graph)
    if len(attr) == len(weight) == index.size(-1):  # Otherwise from_pyg names the fault.
        # Parallel edges are added up, and the rounding must not depend on their order.
        order = torch.from_numpy(_hash(torch.cat([weight, attr], dim=1)).argsort())
        index, attr, weight = index[..., order], attr[order], weight[order]
    batch = torch.zeros(len(x), dtype=torch.long)
    return GraphTensor.from_pyg(
        x, index, attr, batch, 1, edge_weight=weight.flatten(), hops=hops, max_degree=max_degree
    )


def _stable(colours: Colours, refine: Callable[[Colours], Colours]) -> int:
    """Return a hash of the colours after a round that splits no class, but records their joins."""
    classes = -1
    while classes < (classes := len(np.unique(colours))):
        colours = refine(colours)
    return int(colours.sum())


def _product(equation: str, state: GraphTensor, colours: Colours, longest_row: int) -> Colours:
    """Return a hash of the multiset of colours over which ``equation`` sums, for each tuple.

    The sum is a polynomial in one variable for each colour, and each channel evaluates it at a
    random point. Two different polynomials seldom agree there.
    """
    parsed = Equation.parse(equation)
    count, terms = len(parsed.inputs), longest_row**parsed.num_summed
    bits = (53 - terms.bit_length()) // count  # Of a factor, so that float64 holds the sum exactly.
    channels = ceil(64 / (bits - log2(count)))
    salts = _salts(count * channels).reshape(count, 1, channels)
    factors = (_mix(colours[:, None] + salt) >> np.uint64(64 - bits) for salt in salts)
    operands = (state.with_values(torch.from_numpy(rows.astype(np.float64))) for rows in factors)
    return _hash(einsum(equation, *operands).values)


def _hash(rows: Tensor) -> Colours:
    bits = (rows + 0.0).contiguous().numpy().view(np.uint64)  # Adding zero turns -0 into 0.
    return _fold(bits)


def _join(*colours: Colours) -> Colours:
    return _fold(np.stack(colours, axis=1))


def _fold(columns: Colours) -> Colours:
    return _mix(_mix(columns + _salts(columns.shape[1])).sum(1, dtype=np.uint64) + _salts(1))


def _salts(count: int) -> Colours:
    return _mix(np.arange(1, count + 1, dtype=np.uint64))


def _mix(bits: Any) -> Colours:
    """Return the bits scrambled, with the constants of SplitMix64 (Steele, Lea and Flood, 2014)."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
