"""Launch the compiled search for local pairs."""

from torch import Tensor

from pyg_univgnn._kernels.numba.loops import loops
from pyg_univgnn._kernels.reference.support import Check

STEPS = 2**24
"""The edges that the search follows between two checks of the size."""


def run(index: Tensor, num_nodes: int, hops: int, check: Check) -> tuple[Tensor, Tensor]:
    compiled = loops("support")
    nodes = index.new_zeros(4, num_nodes)
    _, lengths, _, degree = nodes
    graph = compiled.list_neighbours(index.contiguous().numpy(), degree.numpy())
    lengths += degree + 1  # Until a node is searched, this is its lower bound.
    done, hops = 0, min(hops, num_nodes)
    while done < num_nodes:
        check(degree, lengths)
        done = compiled.count(graph, hops, lengths.numpy(), done, STEPS)
    check(degree, lengths)
    pairs = index.new_empty(4, int(lengths.sum()))
    compiled.fill(graph, hops, pairs.numpy(), nodes.numpy())
    return pairs, nodes
