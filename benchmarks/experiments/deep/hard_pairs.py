"""Pairs of graphs that are hard to tell apart, on which to choose a model's settings."""

import random
from collections.abc import Iterator
from itertools import combinations

import networkx as nx

DRAWS = 20_000
"""A size limit leaves only so many distinct pairs."""


def cai_furer_immerman(base: nx.Graph, twisted: bool) -> nx.Graph:
    """A node becomes two ends for each of its edges, and a node for each even set of them."""
    graph = nx.Graph()
    for node in base:
        for size in range(0, base.degree(node) + 1, 2):
            for chosen in combinations(base[node], size):
                graph.add_edges_from(((node, chosen), (node, n, n in chosen)) for n in base[node])
    for place, (u, v) in enumerate(base.edges):
        crossed = twisted and place == 0
        graph.add_edges_from(((u, v, bit), (v, u, bit != crossed)) for bit in (False, True))
    return nx.convert_node_labels_to_integers(graph)


def twisted_pairs(seed: int, max_nodes: int) -> Iterator[tuple[nx.Graph, nx.Graph]]:
    """Over distinct connected graphs with no leaf. BREC's are over graphs of up to 7 nodes."""
    draw, bases = random.Random(seed), []
    for _ in range(DRAWS):
        nodes = draw.randint(8, 11)
        base = nx.gnm_random_graph(nodes, nodes + draw.randint(1, 4), draw)
        if nx.is_connected(base) and min(degree for _, degree in base.degree) > 1:
            pair = cai_furer_immerman(base, False), cai_furer_immerman(base, True)
            if len(pair[0]) <= max_nodes and not any(nx.is_isomorphic(base, b) for b in bases):
                bases.append(base)
                yield pair
