"""Local pairs from their definition: dense tensors, and a mask."""

import torch


def distances(edge_index, n):
    """Ignoring direction. It is infinite where there is no path."""
    far = torch.full((n, n), torch.inf)
    far[edge_index[0], edge_index[1]] = far[edge_index[1], edge_index[0]] = 1
    far.fill_diagonal_(0)
    for k in range(n):
        far = far.minimum(far[:, k, None] + far[k])
    return far


def within(graph, hops):
    return (distances(graph.edge_index, graph.num_nodes) <= hops).unsqueeze(-1)
