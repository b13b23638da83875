"""The table of paths and the branch on pairs, from their definitions, on one dense graph.

They share only their constants with the package. Entry (i, j) of a matrix is of paths from j to i.
"""

import torch
from local_twins import distances
from twins import adjacency

from pyg_univgnn._algebra.paths import (
    BOUND,
    DAMPING,
    FIRST_PATH,
    GAIN,
    GROWTH,
    LARGEST_SIZE,
    LEAST_BOUND,
)


def listed_paths(edges, longest):
    """Returns how many walks of 0 to ``longest`` edges never turn straight back, from a list."""
    counts = edges.new_zeros(longest + 1, *edges.shape)
    onward = [column.nonzero().flatten().tolist() for column in edges.T]
    walks = [(node,) for node in range(len(edges))]
    for length in range(longest + 1):
        for walk in walks:
            counts[length, walk[-1], walk[0]] += 1
        walks = [(*w, node) for w in walks for node in onward[w[-1]] if (node,) != w[-2:-1]]
    return counts


def weighted_paths(edges, longest):
    """Returns the same by a recurrence, which is the definition for weights other than 0 and 1."""
    degree = (edges * edges.T).sum(1, keepdim=True)
    onward, eye = (degree - 1).relu(), torch.eye(len(edges), dtype=edges.dtype)
    one_way = (degree - onward) * edges**2 * (edges - edges.T)
    paths = [eye, edges, edges @ edges - degree * eye]
    while len(paths) <= longest:
        paths.append(edges @ paths[-1] - onward * paths[-2] - one_way @ paths[-3])
    return torch.stack(paths)


def path_table(data, hops, max_degree, count=weighted_paths):
    """Returns the features ``[n, n, 4 * hops - 1]``, the scales, and which pairs are local."""
    n, far = data.num_nodes, distances(data.edge_index, data.num_nodes, max_degree)
    edges = adjacency(n, data.edge_index, data.edge_weight[:, None])[..., 0].T
    edges = edges.clamp(-1, 1) * (1 - torch.eye(n))
    is_light = (far == 1).sum(1) <= (n if max_degree is None else max_degree)
    without_hubs = edges * is_light * is_light[:, None]
    paths = torch.cat([count(edges, 2), count(without_hubs, 2 * hops)[3:]]).permute(1, 2, 0)
    first = paths.clamp(-1, 1) * (far[..., None] == torch.arange(2 * hops + 1))
    further, closed = (paths - first).asinh(), far[..., None] + torch.arange(2 * hops + 1)
    cycles = [(further * (closed == size))[..., 2:].sum(2) for size in range(3, 3 * hops + 1)]
    features = torch.cat([FIRST_PATH * first[..., : hops + 1], torch.stack(cycles, 2)], 2)
    mask = (far <= hops)[..., None]
    return features * mask, GAIN / (1 + DAMPING * (features * mask).abs().sum((1, 2))), mask


def branch(weights, data, hops, max_degree, act):
    """Returns the correction. ``weights`` is a ``Weights`` of ``deep_twins``."""
    x, (features, scales, mask) = data.x, path_table(data, hops, max_degree)
    filters = weights["lin_paths"](features)
    if data.edge_attr.size(1):
        on_edges = adjacency(len(x), data.edge_index, weights["lin_edges"](data.edge_attr))
        filters = filters + on_edges.transpose(0, 1)
    sums = (mask * act(filters) * (1 + weights["lin_nodes"](x))).sum(1)
    sums = sums * (1 + GROWTH * weights.tensor("gate_bias"))
    return bounded(scales[:, None] * sums @ weights["lin_out"].tensor("weight"), x)


def bounded(correction, x):
    sizes = x.square().mean(1, keepdim=True).clamp(max=LARGEST_SIZE) if x.size(1) else 1
    narrowing = min(1, correction.size(1) / max(x.size(1), 1)) ** 4
    bounds = BOUND * narrowing * sizes**2 + LEAST_BOUND
    return correction / (1 + (correction / bounds).square().mean(1, keepdim=True)).sqrt()
