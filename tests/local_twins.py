"""Local pairs from their definition: dense tensors, and a mask."""

import torch


def distances(edge_index, n, max_degree=None):
    """Ignoring direction. It is infinite where there is no edge, and no path free of hubs."""
    far = torch.full((n, n), torch.inf)
    far[edge_index[0], edge_index[1]] = far[edge_index[1], edge_index[0]] = 1
    far.fill_diagonal_(0)
    is_hub = (far == 1).sum(1) > (n if max_degree is None else max_degree)
    for k in range(n):
        through = far[:, k, None] + far[k]
        far = far.minimum(through.masked_fill(is_hub[:, None] | is_hub[k] | is_hub, torch.inf))
    return far


def within(graph, hops, max_degree=None):
    return (distances(graph.edge_index, graph.num_nodes, max_degree) <= hops).unsqueeze(-1)
