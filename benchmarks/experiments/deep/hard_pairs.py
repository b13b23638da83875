"""Pairs of graphs that are hard to tell apart, on which to choose a model's settings."""

import random
from collections.abc import Iterator
from itertools import combinations

import networkx as nx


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
    """Over random connected graphs of 4 to 9 nodes with no leaf."""
    draw = random.Random(seed)
    while True:
        nodes = draw.randint(4, 9)
        base = nx.gnm_random_graph(nodes, nodes + draw.randint(1, 4), draw)
        if nx.is_connected(base) and min(degree for _, degree in base.degree) > 1:
            pair = cai_furer_immerman(base, False), cai_furer_immerman(base, True)
            if len(pair[0]) <= max_nodes:
                yield pair
